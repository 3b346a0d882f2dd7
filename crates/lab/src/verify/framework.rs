//! What to tell the users of each framework.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub(super) enum Framework {
    #[default]
    PyTorch,
    Keras,
    #[serde(rename = "JAX")]
    Jax,
}

pub(super) struct Words {
    /// As the watchers write it.
    pub name: &'static str,
    /// What gives all instances the first one's weights.
    pub broadcaster: &'static str,
    /// What reduces the gradients.
    pub reducer: &'static str,
    /// All that exact training takes.
    pub trainer: &'static str,
    pub seeder: &'static str,
    /// What fixes the thread count.
    pub set_up: &'static str,
}

impl Framework {
    pub fn words(self) -> Words {
        match self {
            Self::PyTorch => Words {
                name: "PyTorch",
                broadcaster: "podrun.torch.Replicas",
                reducer: "podrun.torch.Replicas.backward",
                trainer: "podrun.torch.Loader and podrun.torch.Replicas",
                seeder: "torch.manual_seed",
                set_up: "podrun.torch.init",
            },
            Self::Keras => Words {
                name: "Keras",
                broadcaster: "podrun.keras.distribute",
                reducer: "podrun.keras.distribute",
                trainer: "podrun.keras.distribute",
                seeder: "keras.utils.set_random_seed",
                set_up: "the import of podrun.keras",
            },
            Self::Jax => Words {
                name: "JAX",
                broadcaster: "podrun.jax.broadcast",
                reducer: "podrun.jax.value_and_grad",
                trainer: "podrun.jax.Loader and podrun.jax.value_and_grad",
                seeder: "jax.random.key with a fixed number",
                set_up: "the import of podrun.jax",
            },
        }
    }
}
