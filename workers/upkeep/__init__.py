"""The care of RQ's keys that no worker owns. The leading scheduler runs it, off the projector's path.

All of it is safe to repeat, and none of it unpickles anything.
"""
