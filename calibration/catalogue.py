"""Every world, by name."""

from calibration import contrasts, features, intervals, planes, steering

WORLDS = {world.name: world for module in (planes, features, contrasts, steering, intervals) for world in module.WORLDS}
