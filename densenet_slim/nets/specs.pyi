from nets.specs import *  # noqa: F403
