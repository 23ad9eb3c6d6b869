from nets.functional import *  # noqa: F403
