//! Both paths of the verbs backend on the real mlx5 provider, over the model in `tests/mlx5`.

#![cfg(feature = "verbs")]

// `tests/run` skips them by this name where the model cannot run.
mod mlx5_model {
    mod bridge;
    mod contract;
    mod faults;
    mod wqes;
}
