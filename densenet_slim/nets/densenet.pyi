from nets.densenet import *  # noqa: F403
