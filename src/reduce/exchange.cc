#include "reduce/exchange.h"

#include "device/bytes.h"
#include "device/fold.h"
#include "device/trace.h"

namespace isoshard {

Exchange::Exchange(GroupRef unit, const std::vector<at::Tensor>& gradients, std::vector<ReadyGradients> offers,
                   Communicator& transport, SideStream& stream)
    : unit_(std::move(unit)),
      offers_(std::move(offers)),
      transport_(transport),
      stream_(stream),
      is_used_(gradients.size()),
      grad_dtypes_(gradients.size(), kUnused) {
  const TraceRange range("exchange", unit_->name);
  for (const ReadyGradients& offer : offers_) {
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      if (offer.dtypes[index] == kUnused) continue;
      const at::ScalarType dtype = unit_->parameters()[index]->grad_dtype(offer.dtypes[index]);
      grad_dtypes_[index] = is_used_[index] ? c10::promoteTypes(grad_dtypes_[index], dtype) : dtype;
      is_used_[index] = true;
    }
    if (offer.creates_graph) graph_stream_ = current_stream(unit_->device());
  }
  ++unit_->stats.exchanges;
  // The store may have to convert them, which is work for the computing's stream. They must outlive the fold.
  if (stream.is_beside(unit_->device())) existing_ = existing_gradients(*unit_);
  const auto start = [&] {
    terms_ = transport.sums() ? sum_natively(*unit_, gradients, is_used_, transport)
                              : send_terms(unit_, gradients, offers_, transport, stream.is_beside(unit_->device()));
  };
  // The computing waits for the packing alone, and can then reuse the gradients' memory.
  stream.run(unit_->device(), Waiter::Stream, start).wait();
  if (!stream.is_beside(unit_->device())) return;
  // A wait only orders streams there, so every stage is queued now. The computing waits for them a round later.
  stored_ = stream.run(unit_->device(), unit_->waiter(), [&] {
    while (stage_ != Stage::Stored) take_stage();
  });
}

void Exchange::advance() {
  const TraceRange range("fold", unit_->name);
  if (stage_ != Stage::Stored) stored_ = stream_.run(unit_->device(), unit_->waiter(), [&] { take_stage(); });
  stored_.wait();
}

void Exchange::take_stage() {
  if (stage_ == Stage::Relaying) {
    if (relay_->advance(transport_)) stage_ = Stage::Stored;
  } else if (stage_ == Stage::Spreading) {
    finish_spreading();
  } else if (Terms terms = std::exchange(terms_, {})(); unit_->is_replicated() && transport_.ranks() > 1) {
    fold_and_spread(terms);
  } else if (unit_->replicas() > 1 && !transport_.sums()) {
    start_relay(std::move(terms));
  } else {
    fold_shards(terms);
  }
}

void Exchange::fold_shards(const Terms& terms) {
  stage_ = Stage::Stored;
  store_gradients(*unit_, grad_dtypes_, graph_stream_,
                  [&](std::size_t index, const at::Tensor& previous, const at::Tensor& total) {
                    fold_into(terms[index], previous, unit_->fold_rule(), total);
                  });
}

void Exchange::fold_and_spread(const Terms& terms) {
  stage_ = Stage::Spreading;
  const std::vector<at::Tensor> existing = existing_gradients(*unit_);
  const auto fold = [&](std::size_t index, int owner, const at::Tensor& bytes) {
    const at::Tensor previous =
        existing[index].defined() ? owned_piece(existing[index].contiguous(), owner, transport_.ranks()) : at::Tensor();
    fold_into(terms[index], previous, unit_->fold_rule(), view_flat(bytes, grad_dtypes_[index]));
  };
  spread_ = transport_.gather(unit_->layout_for(grad_dtypes_), unit_->device(), fold);
}

void Exchange::finish_spreading() {
  stage_ = Stage::Stored;
  const at::Tensor whole = std::exchange(spread_, {})().front();
  const Layout layout = unit_->layout_for(grad_dtypes_);
  store_gradients(*unit_, grad_dtypes_, graph_stream_,
                  [&](std::size_t index, const at::Tensor& /*previous*/, const at::Tensor& total) {
                    cast_into(view_bytes(whole, layout.in_whole(index), grad_dtypes_[index]), total);
                  });
}

void Exchange::start_relay(Terms terms) {
  const bool relays = unit_->behaviour().sync_replicas;
  std::vector<at::ScalarType> sum_dtypes(terms.size(), kUnused);
  for (std::size_t index = 0; index < terms.size(); ++index) {
    Parameter& parameter = *unit_->parameters()[index];
    at::Tensor& kept = parameter.kept.for_replicas;
    if (!is_used_[index] && !kept.defined()) continue;
    if (!is_used_[index]) grad_dtypes_[index] = parameter.grad_dtype(kept.scalar_type());
    at::ScalarType& dtype = sum_dtypes[index] = widened(grad_dtypes_[index]);
    for (const ReadyGradients& offer : offers_) {
      if (offer.dtypes[index] != kUnused) dtype = c10::promoteTypes(dtype, offer.dtypes[index]);
    }
    if (kept.defined()) terms[index].insert(terms[index].begin(), std::exchange(kept, {}));
    if (relays) continue;
    kept =
        partial_sum(terms[index], parameter.stored().values.numel(), at::TensorOptions(dtype).device(unit_->device()));
  }
  stage_ = relays ? Stage::Relaying : Stage::Stored;
  if (relays) relay_.emplace(unit_, std::move(terms), std::move(sum_dtypes), grad_dtypes_, graph_stream_, transport_);
}

}  // namespace isoshard
