from nets.nets_factory import *  # noqa: F403
