"""The daemon: settings, the rounds, the control socket and systemd."""
