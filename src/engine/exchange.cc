#include "engine/exchange.h"

#include "engine/touched_rows.h"
#include "tensor/bytes.h"
#include "tensor/fold.h"
#include "tensor/trace.h"

namespace isoshard {

Exchange::Exchange(UnitRef unit, std::vector<at::Tensor> terms, std::vector<Offer> offers, Transport& transport)
    : unit_(std::move(unit)), terms_(std::move(terms)), offers_(std::move(offers)), is_used_(terms_.size()) {
  const TraceRange range("exchange", unit_->name);
  for (const Offer& offer : offers_) {
    for (std::size_t index = 0; index < terms_.size(); ++index) {
      if (offer.dtypes[index] != kUnused) is_used_[index] = true;
    }
  }
  ++unit_->stats.exchanges;
  transfer_ = transport.sums() ? start_native_sum(transport) : start_exchange(transport);
}

std::int64_t Exchange::row_bytes(std::size_t parameter, at::ScalarType dtype) const {
  return extent_of(unit_->parameters()[parameter]->cut_shape(), dtype).row_bytes;
}

Transfer Exchange::start_exchange(Transport& transport) {
  for (const Offer& offer : offers_) {
    std::vector<Extent> extents = unit_->extents_for(offer.dtypes);
    for (const PackedTable& table : offer.packed) {
      extents[table.parameter] = extent_of_touched_rows(extents[table.parameter], table.room, unit_->owners());
    }
    layouts_.emplace_back(std::move(extents), unit_->owners());
  }
  return exchange(transport, layouts_, unit_->device(), [&](std::size_t index, int owner, const at::Tensor& bytes) {
    const at::Tensor piece = owned_piece(terms_[index], owner, unit_->owners());
    if (offers_[transport.rank()].room_for(index) > 0) {
      pack_touched_rows(piece, row_bytes(index, piece.scalar_type()), bytes);
    } else {
      cast_into(piece, view_flat(bytes, piece.scalar_type()));
    }
  });
}

// One collective has one dtype, so everything travels in the widest.
Transfer Exchange::start_native_sum(Transport& transport) {
  at::ScalarType real = at::kFloat;
  for (const auto& parameter : unit_->parameters()) {
    for (const at::ScalarType dtype : {parameter->compute_dtype(), parameter->stored().values.scalar_type()}) {
      if (c10::toRealValueType(dtype) == at::kDouble) real = at::kDouble;
    }
  }
  for (std::size_t index = 0; index < terms_.size(); ++index) {
    const bool is_complex = c10::isComplexType(unit_->parameters()[index]->compute_dtype());
    native_dtypes_.push_back(!is_used_[index] ? kUnused : (is_complex ? c10::toComplexType(real) : real));
  }
  const Layout& layout = layouts_.emplace_back(unit_->layout_for(native_dtypes_));
  const std::int64_t stride = std::max(layout.parcel_bytes(0), kAlignment);
  const at::Tensor parts = allocate_bytes(stride * transport.ranks(), unit_->device()).zero_();
  const auto write = [&](std::size_t index, int owner, const at::Tensor& bytes) {
    if (!terms_[index].defined()) return;
    cast_into(owned_piece(terms_[index], owner, unit_->owners()), view_flat(bytes, native_dtypes_[index]));
  };
  for (int rank = 0; rank < transport.ranks(); ++rank) {
    write_parcel(layout, rank % unit_->owners(), write, view_bytes(parts, {stride * rank, stride}));
  }
  terms_.clear();
  return transport.reduce_scatter(view_flat(parts, real));
}

void Exchange::advance(Transport& transport) {
  const TraceRange range("fold", unit_->name);
  if (stage_ == Stage::Relaying) {
    if (relay_->advance(transport)) stage_ = Stage::Done;
  } else if (stage_ == Stage::Spreading) {
    finish_spreading();
  } else if (unit_->is_replicated()) {
    fold_and_spread(receive_terms(transport), transport);
  } else if (unit_->replicas() > 1 && !transport.sums()) {
    start_relay(receive_terms(transport), transport);
  } else {
    fold_shards(receive_terms(transport));
  }
}

Terms Exchange::receive_terms(const Transport& transport) {
  const std::vector<at::Tensor> parcels = std::exchange(transfer_, {})();
  const std::vector<at::Tensor> mine = std::exchange(terms_, {});
  const int owner = transport.rank() % unit_->owners();
  const int first = transport.rank() - owner;
  Terms terms(is_used_.size());
  if (transport.sums()) {
    const std::vector<ByteRange> pieces = layouts_.front().pieces_in_parcel(owner);
    for (std::size_t index = 0; index < terms.size(); ++index) {
      if (is_used_[index]) terms[index] = {view_bytes(parcels.front(), pieces[index], native_dtypes_[index])};
    }
    return terms;
  }
  for (int sender = first; sender < first + unit_->owners(); ++sender) {
    const std::vector<ByteRange> pieces = layouts_[sender].pieces_in_parcel(owner);
    for (std::size_t index = 0; index < terms.size(); ++index) {
      const at::ScalarType dtype = offers_[sender].dtypes[index];
      if (dtype == kUnused) continue;
      if (sender == transport.rank()) {
        terms[index].push_back(owned_piece(mine[index], owner, unit_->owners()));
      } else if (offers_[sender].room_for(index) == 0) {
        terms[index].push_back(view_bytes(parcels[sender], pieces[index], dtype));
      } else {
        const Rows rows = owned_rows(unit_->parameters()[index]->cut_shape().front(), owner, unit_->owners());
        const at::Tensor dense = allocate_bytes(rows.count * row_bytes(index, dtype), c10::kCPU);
        unpack_touched_rows(view_bytes(parcels[sender], pieces[index]), row_bytes(index, dtype), dense);
        terms[index].push_back(view_flat(dense, dtype));
      }
    }
  }
  return terms;
}

void Exchange::fold_shards(const Terms& terms) {
  stage_ = Stage::Done;
  unit_->store_gradients([&](std::size_t index) { return is_used_[index]; },
                         [&](std::size_t index, const at::Tensor& previous, const at::Tensor& total) {
                           fold_into(terms[index], previous, unit_->fold_rule(), total);
                         });
}

void Exchange::fold_and_spread(const Terms& terms, Transport& transport) {
  if (transport.ranks() == 1) return fold_shards(terms);
  stage_ = Stage::Spreading;
  const std::vector<at::Tensor> existing = unit_->store().gradients();
  std::vector<at::ScalarType> dtypes;
  for (std::size_t index = 0; index < terms.size(); ++index) {
    dtypes.push_back(is_used_[index] ? unit_->parameters()[index]->stored().values.scalar_type() : kUnused);
  }
  layouts_ = {unit_->layout_for(dtypes)};
  transfer_ =
      transport.gather(layouts_.front(), unit_->device(), [&](std::size_t index, int owner, const at::Tensor& bytes) {
        const at::Tensor previous = existing[index].defined()
                                        ? owned_piece(existing[index].contiguous(), owner, transport.ranks())
                                        : at::Tensor();
        fold_into(terms[index], previous, unit_->fold_rule(), view_flat(bytes, dtypes[index]));
      });
}

void Exchange::finish_spreading() {
  stage_ = Stage::Done;
  const at::Tensor whole = std::exchange(transfer_, {})().front();
  unit_->store_gradients([&](std::size_t index) { return is_used_[index]; },
                         [&](std::size_t index, const at::Tensor& /*previous*/, const at::Tensor& total) {
                           cast_into(view_bytes(whole, layouts_.front().in_whole(index), total.scalar_type()), total);
                         });
}

void Exchange::start_relay(Terms terms, Transport& transport) {
  const bool relays = unit_->behaviour().sync_replicas;
  std::vector<at::ScalarType> sum_dtypes(terms.size(), kUnused);
  for (std::size_t index = 0; index < terms.size(); ++index) {
    Parameter& parameter = *unit_->parameters()[index];
    at::Tensor& kept = parameter.kept_for_replicas;
    if (!is_used_[index] && !kept.defined()) continue;
    at::ScalarType& dtype = sum_dtypes[index] = widened(parameter.stored().values.scalar_type());
    for (const Offer& offer : offers_) {
      if (offer.dtypes[index] != kUnused) dtype = c10::promoteTypes(dtype, offer.dtypes[index]);
    }
    if (kept.defined()) terms[index].insert(terms[index].begin(), std::exchange(kept, {}));
    if (relays) continue;
    kept =
        partial_sum(terms[index], parameter.stored().values.numel(), at::TensorOptions(dtype).device(unit_->device()));
  }
  stage_ = relays ? Stage::Relaying : Stage::Done;
  if (relays) relay_.emplace(unit_, std::move(terms), std::move(sum_dtypes), transport);
}

}  // namespace isoshard
