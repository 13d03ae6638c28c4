from bisect_nn.backends.abilities import Unseen, Watch, Watchable, WatchedJob, WatchedRun, Witness  # noqa: F401
