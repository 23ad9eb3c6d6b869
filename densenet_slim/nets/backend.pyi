from nets.backend import *  # noqa: F403
