"""`run`: starts a program under the hooks, and sums up and judges its run. `warm` and the plugin use it too."""
