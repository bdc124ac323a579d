"""What `tilewright bench` finds here."""

from tilewright.workloads.profiles import bench_profiles

BENCHMARKS = {"profiles": bench_profiles}
