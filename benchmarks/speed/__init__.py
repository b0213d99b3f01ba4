"""admitq's speed, beside other Redis task queues. docs/performance.md gives the method and the figures."""
