"""The gated delta rule, and the scans whose decay differs from channel to channel."""
