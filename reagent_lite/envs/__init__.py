"""Running policies in Gymnasium environments. Importing this registers the built-in ones."""

import gymnasium

gymnasium.register("reagent_lite/Notification-v0", "reagent_lite.envs.notification:Notification")
gymnasium.register("reagent_lite/Catalog-v0", "reagent_lite.envs.catalog:Catalog")
gymnasium.register("reagent_lite/JoinOrder-v0", "reagent_lite.envs.join_order:JoinOrder")
gymnasium.register("reagent_lite/Subscription-v0", "reagent_lite.envs.subscription:Subscription")
