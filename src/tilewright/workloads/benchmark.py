"""What `tilewright bench` finds here."""

from tilewright.workloads.host_time import bench_host_time
from tilewright.workloads.profiles import bench_profiles
from tilewright.workloads.requests import bench_requests

BENCHMARKS = {"requests": bench_requests, "host_time": bench_host_time, "profiles": bench_profiles}
