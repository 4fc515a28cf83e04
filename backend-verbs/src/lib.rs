//! The Verbs traits on real adapters.
