"""FM's recipe. The default is sized for a large log."""

import mxzoo as mz

from .optimizer import small_rates

model_cfg = mz.EasyDict(
    numeric="bins",  # how numbers are read: bins, floats or both
    emb_dim=10,
    emb_stddev=0.01,  # vectors that start at zero have no gradient, and stay there
)

_bars = mz.Preset.like_bars({"table_l2": 5e-6}, {"emb_stddev": 1e-4})

recipe = mz.Recipe(
    name="fm",
    model_cfg=model_cfg,
    family="factorized",
    settings={"batch_size": 4096, "epochs": 1},
    presets={
        "small": mz.Preset(
            {"batch_size": 512, "epochs": 3, **small_rates, "decay_share": 0.5, "access_threshold": 2},
            {"numeric": "both", "emb_dim": 8, "emb_stddev": 0.001},
        ),
        "bars": _bars,
        "frappe": _bars.shortened({"epochs": 15, "learning_rate": 0.02, "sparse_learning_rate": 0.02}),
    },
)
