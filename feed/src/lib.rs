//! A PGM sender and listener that test an ib2roce bridge.
