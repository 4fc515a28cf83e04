//! The console commands of ib2roce.
