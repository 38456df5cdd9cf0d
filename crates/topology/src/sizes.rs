use serde::{Deserialize, Serialize};

/// Declares each size once, as a field and as a setter of the same name.
macro_rules! sizes {
    ($(#[doc = $doc:literal] $name:ident,)*) => {
        /// The parallel sizes that a user chose. [`Mapping::new`](crate::Mapping::new) works out
        /// the rest.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct Sizes {
            $(#[doc = $doc] pub $name: Option<usize>,)*
        }

        impl Sizes {
            $(
                #[doc = $doc]
                #[must_use]
                pub fn $name(self, $name: impl Into<Option<usize>>) -> Self {
                    Self { $name: $name.into(), ..self }
                }
            )*
        }
    };
}

sizes! {
    /// Pipeline stages. Default: 1.
    pp,
    /// Attention's tensor parallelism. Default: what the other attention sizes leave of a stage.
    attn_tp,
    /// Attention's context parallelism. Default: 1.
    attn_cp,
    /// Attention's replicas. Default: what is left if `attn_tp` is given, otherwise 1.
    attn_dp,
    /// The dense MLP's tensor parallelism. Default: `attn_tp` × `attn_cp`.
    dense_tp,
    /// Each expert's tensor parallelism. Default: a stage's ranks ÷ `moe_ep`.
    moe_tp,
    /// Expert parallelism. Default: 1.
    moe_ep,
    /// The vision tower's tensor parallelism, which divides `attn_tp`. Default: `attn_tp`.
    vision_tp,
    /// Nodes, each with an equal block of consecutive ranks. Default: 1.
    nnodes,
    /// The device index of local rank 0. Default: 0.
    base_device,
    /// How far apart the device indices of consecutive local ranks are. Default: 1.
    device_step,
}
