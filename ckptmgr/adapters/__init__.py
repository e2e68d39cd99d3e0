"""One package for each kind of training loop. Each uses the interface of `ckptmgr.core` alone."""
