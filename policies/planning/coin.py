from policies.planning.logging_policy import LoggingPolicy

Coin = LoggingPolicy
