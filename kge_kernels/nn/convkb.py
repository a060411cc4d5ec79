import torch
from torch import Tensor, nn

from ..ops import Form
from ..ops.checks import widen
from ..query.layers import are_plain, check_plain, check_sizes, check_widths
from ..query.query import Fused, Query, Unfused
from ..query.rows import Rows, concat, vector
from ..query.score_ops import define_score_op
from .interaction import Interaction


class ConvKBInteraction(Interaction):
    """``sum_fj W_fj relu(a_f h_j + b_f r_j + c_f t_j + bias_f) + bias`` (Nguyen et al., 2018)."""

    def __init__(
        self, hidden_dropout_rate: float = 0.0, embedding_dim: int = 200, num_filters: int = 400
    ) -> None:
        super().__init__()
        check_sizes(embedding_dim=embedding_dim, num_filters=num_filters)
        self.embedding_dim, self.num_filters = embedding_dim, num_filters
        self.conv = nn.Conv2d(1, num_filters, (1, 3))
        self.activation = nn.ReLU()
        self.hidden_dropout = nn.Dropout(hidden_dropout_rate)
        self.linear = nn.Linear(embedding_dim * num_filters, 1)

    def reset_parameters(self) -> None:
        """Every filter starts as the translation ``0.1 (h + r - t)``, as in the paper."""
        nn.init.xavier_uniform_(self.linear.weight, nn.init.calculate_gain("relu"))
        with torch.no_grad():
            self.conv.weight.copy_(self.conv.weight.new_tensor([0.1, 0.1, -0.1]))
            for bias in (self.conv.bias, self.linear.bias):
                assert bias is not None
                bias.zero_()

    def tail_query(self, h: Rows, r: Rows) -> Query:
        return self._query(h, r, self.conv.weight.flatten(1))

    def head_query(self, r: Rows, t: Rows) -> Query:
        return self._query(r, t, self.conv.weight.flatten(1).roll(-1, 1))

    def _query(self, x: Rows, y: Rows, taps: Tensor) -> Query:
        """``taps`` are each filter's factors on x, y and the candidate."""
        check_plain(nn.Conv2d, conv=self.conv)
        check_plain(nn.Linear, linear=self.linear)
        assert self.conv.bias is not None
        check_widths(self.embedding_dim, x, y)
        output, bias = self.linear.weight.view(self.num_filters, -1), self.conv.bias.unsqueeze(1)
        if are_plain([self.activation, self.hidden_dropout], "r"):
            rows = concat(x, y, vector(self.linear.bias))
            return Fused(Form("filters", query_bias=True), rows, torch.cat([output, taps, bias], 1))

        def formula(q: Tensor, e: Tensor) -> Tensor:
            (x, y), (on_x, on_y, on_e) = q[:, None, None].chunk(2, -1), taps.split(1, 1)
            features = self.activation(torch.addcmul(on_x * x + on_y * y + bias, on_e, e.unsqueeze(2)))
            return self.hidden_dropout(features).flatten(2) @ widen(output).flatten() + self.linear.bias

        return Unfused(concat(x, y), formula, pair_width=output.numel())


define_score_op(
    "convkb",
    lambda shapes: ConvKBInteraction(embedding_dim=shapes[2][1] // shapes[0][0], num_filters=shapes[0][0]),
    weights=True,
)
