"""Every world, by name."""

from calibration import concepts, contrasts, features, intervals, planes, probes, steering

WORLDS = {
    world.name: world
    for module in (planes, features, contrasts, steering, probes, concepts, intervals)
    for world in module.WORLDS
}
