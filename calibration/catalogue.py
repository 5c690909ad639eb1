"""Every world, by name."""

from calibration import contrasts, features, intervals, planes, probes, steering

WORLDS = {
    world.name: world
    for module in (planes, features, contrasts, steering, probes, intervals)
    for world in module.WORLDS
}
