"""What each back end lacks, and what work costs on it. Code above ``ops/`` reads this, never the device."""

from typing import NamedTuple

from .forms import PROJECTING


class Traits(NamedTuple):
    #: The ops, forms and fold steps without a kernel here. They take their portable implementation.
    #: A form may lack only one use, which follows its name.
    lacks: frozenset[str]
    #: Whether results are ready when an op returns, so that reading ids on the host costs no wait.
    synchronous: bool
    #: Whether torch's own gathers, and its products with one matrix for all rows, beat our kernels.
    prefers_torch: bool
    #: How many times the base size a chunk of work is. A GPU's must outlast its launches.
    chunk_scale: int
    #: The rows from which it pays to rearrange a network's weights first, which takes many small ops.
    rows_to_rearrange: int
    #: The widest query that a projecting form's sweep takes. A GPU holds projected rows in registers.
    widest_projection: int


CPP = Traits(
    lacks=frozenset({"relation_products"}),
    synchronous=True,
    prefers_torch=False,
    chunk_scale=1,
    rows_to_rearrange=32,
    widest_projection=2**62,
)
TRITON = Traits(
    lacks=frozenset(
        {
            *("conve_layers", "convolve_graph", "core_gradients", "spectrum"),
            *[f"{form} paired" for form in PROJECTING],
            "layer_hidden backward",
            *("convolve", "correlate", "dropped_product"),
        }
    ),
    synchronous=False,
    prefers_torch=True,
    chunk_scale=8,
    rows_to_rearrange=16384,
    widest_projection=512,
)
#: By the name of the back end's module.
TRAITS = {"kge_kernels.cpu": CPP, "kge_kernels.gpu": TRITON}
