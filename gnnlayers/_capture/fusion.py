"""Merges neighboring calls of a tape into one."""

from typing import Any

import torch

from gnnlayers._capture.dispatch import argument, aten, leaves
from gnnlayers._capture.tape import Call, Tape, View

_BATCH_NORM = torch.ops.gnnlayers.batch_norm.default
_BATCH_NORM_BACKWARD = torch.ops.gnnlayers.batch_norm_backward.default
_LIVE_SUM = torch.ops.gnnlayers.live_sum.default
_WEIGHT_GRADIENT = torch.ops.gnnlayers.segment_matmul_weight_gradient.default


class Fusion:
    """Moves a ReLU and a residual into the batch norm before them, forward and backward; moves a
    bias's gradient into its weight's; and drops the zeros that a scatter's sum is added to."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._gone, self._renamed = tape, set[Call](), dict[int, int]()
        self._calls = tape.calls
        self._place = {call: place for place, call in enumerate(self._calls)}
        self._stage = {call: stage for stage in tape.stages for call in stage.calls}
        self._maker = {buffer: call for call in self._calls for buffer in call.makes}
        self._readers: dict[int, list[Any]] = {}
        for call in self._calls:
            for view in leaves(View, call.named):
                self._readers.setdefault(view.buffer, []).append(call)
        for view in tape.results:
            self._readers.setdefault(view.buffer, []).append(None)

    def run(self) -> None:
        for call in self._calls:
            if call.op is _BATCH_NORM and (out := self._fuse_relu(call)) is not None:
                self._fuse_residual(call, out)
            elif call.op in (aten.add.Tensor, aten.add_.Tensor) and call not in self._gone:
                self._drop_zeros(call)
            elif call.op is _LIVE_SUM:
                self._fuse_bias(call)
        self._tape.remove(self._gone, self._renamed)

    def _users(self, view: View) -> list[Any]:
        return [call for call in self._readers.get(view.buffer, []) if call not in self._gone]

    def _is_unchanged(self, views: Any, first: Call, last: Call) -> bool:
        buffers = {view.buffer for view in leaves(View, views)}
        between = self._calls[self._place[first] + 1 : self._place[last]]
        edited = any(call.writes & buffers for call in between if call not in self._gone)
        return self._stage[first] is self._stage[last] and not edited

    def _fuse_relu(self, norm: Call) -> View | None:
        """Gives what the ReLU's result is called."""
        normed, mean, _ = norm.results
        relu, *others = self._users(normed) or [None]
        if relu is None or relu.op not in (aten.relu.default, aten.relu_.default):
            return None
        out = relu.results[0]
        if relu.named["self"] != normed or not out.is_like(normed) or (others and out != normed):
            return None
        norm.named["relu"] = True
        self._gone.add(relu)
        if out != normed:
            self._renamed[normed.buffer] = out.buffer
        for backward in self._users(mean):
            if backward is not None and backward.op is _BATCH_NORM_BACKWARD:
                self._fuse_mask(norm, relu, backward)
        return out

    def _fuse_mask(self, norm: Call, relu: Call, backward: Call) -> None:
        upstream, out = backward.named["upstream"], relu.results[0]
        mask, bias = self._maker.get(upstream.buffer), norm.named.get("bias")
        if mask is None or mask.op is not aten.threshold_backward.default:
            return
        grad = mask.named["grad_output"]
        if (
            (mask.named["self"], mask.named["threshold"], mask.results) == (out, 0, [upstream])
            and (grad.shape, grad.dtype) == (upstream.shape, upstream.dtype)
            and self._users(upstream) == [backward]
            and self._is_unchanged(grad, mask, backward)
            and self._is_unchanged([out, bias], relu, backward)
        ):
            backward.named |= {"upstream": grad, "relu": True, "bias": bias}
            self._readers[grad.buffer].append(backward)
            self._gone.add(mask)

    def _fuse_residual(self, norm: Call, out: View) -> None:
        add, *others = self._users(out) or [None]
        if add is None or others or add.op is not aten.add.Tensor or _alpha(add) != 1:
            return
        terms = [add.named["self"], add.named["other"]]
        residual = terms[terms[0] == out]
        if out not in terms or not isinstance(residual, View) or not add.results[0].is_like(out):
            return
        maker = self._maker.get(residual.buffer)
        if (
            (residual.shape, residual.dtype) == (out.shape, out.dtype)
            and (maker is None or self._place[maker] < self._place[norm])
            and self._is_unchanged(residual, norm, add)
        ):
            norm.named["residual"] = residual
            self._readers[residual.buffer].append(norm)
            self._renamed[out.buffer] = add.results[0].buffer
            self._gone.add(add)

    def _fuse_bias(self, total: Call) -> None:
        """The kernel for `x.T @ y` can sum the rows of y as it reads them."""
        rows, (bias,) = total.named["x"], total.results
        for product in filter(None, self._users(rows)):
            first, last = sorted([product, total], key=self._place.__getitem__)
            if (
                product.op is _WEIGHT_GRADIENT
                and not product.named["bias"]
                and product.named["ptr"] == total.named["ptr"] is not None
                and product.named["gather_rows"] is product.named["scatter_rows"] is None
                and product.named["lead"] == [1]
                and rows in product.named["pairs"]
                and rows.dtype == bias.dtype
                and self._is_unchanged(rows, first, last)
                and all(self._place[u] > self._place[product] for u in self._users(bias) if u)
            ):
                if product.named["pairs"][1] != rows:
                    self._transpose(product)
                product.named["bias"] = True
                product.results.append(bias)
                product.makes.add(bias.buffer)
                self._gone.add(total)
                return

    def _transpose(self, product: Call) -> None:
        """Swaps its factors, and copies its result into the shape that it had."""
        (old,), calls = product.results, self._stage[product].calls
        (_, k, n), buffer = old.shape, self._tape.new_buffer()
        product.named["pairs"].reverse()
        product.results, product.makes = (
            [View(buffer, 0, (1, n, k), (n * k, k, 1), old.dtype)],
            {buffer},
        )
        transposed = View(buffer, 0, old.shape, (n * k, 1, k), old.dtype)
        named = {"self": transposed, "memory_format": torch.contiguous_format}
        calls.insert(
            calls.index(product) + 1, Call(aten.clone.default, named, [old], makes={old.buffer})
        )

    def _drop_zeros(self, add: Call) -> None:
        zeros, total, out = add.named["self"], add.named["other"], add.results[0]
        if not isinstance(zeros, View) or not isinstance(total, View) or _alpha(add) != 1:
            return
        fill = self._maker.get(zeros.buffer)
        if (
            fill is not None
            and fill.op in (aten.new_zeros.default, aten.zeros.default, aten.zeros_like.default)
            and fill.results == [zeros]
            and self._readers[zeros.buffer][0] is add
            and self._users(total) == [add]
            and total.buffer in self._maker
            and total.is_like(out)
        ):
            self._renamed[total.buffer] = out.buffer
            self._gone |= {add, fill} if out == zeros or self._users(zeros) == [add] else {add}


def _alpha(add: Call) -> Any:
    return argument(add.op, add.named, "alpha")
