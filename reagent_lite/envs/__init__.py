"""Gymnasium environments: the built-in ones, which this import registers, and playing any."""

import gymnasium

gymnasium.register("reagent_lite/Notification-v0", "reagent_lite.envs.notification:Notification")
gymnasium.register("reagent_lite/JoinOrder-v0", "reagent_lite.envs.join_order:JoinOrder")
