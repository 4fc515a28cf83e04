//! What makes ib2roce a Linux service: daemon mode, logs, systemd and the control socket.
