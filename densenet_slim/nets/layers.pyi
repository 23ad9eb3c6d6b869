from nets.layers import *  # noqa: F403
