#include "engine/exchange.h"

#include "tensor/bytes.h"
#include "tensor/fold.h"

namespace isoshard {

Exchange::Exchange(UnitRef unit, std::vector<at::Tensor> terms, std::vector<Offer> offers, Transport& transport)
    : unit_(std::move(unit)), terms_(std::move(terms)), offers_(std::move(offers)), is_used_(terms_.size()) {
  for (const Offer& offer : offers_) {
    layouts_.push_back(unit_->layout_for(offer.dtypes));
    for (std::size_t index = 0; index < terms_.size(); ++index) {
      if (offer.dtypes[index] != kUnused) is_used_[index] = true;
    }
  }
  ++unit_->stats.exchanges;
  transfer_ =
      exchange(transport, layouts_, unit_->device(), [&](std::size_t index, int owner, const at::Tensor& bytes) {
        const at::Tensor piece = owned_piece(terms_[index], owner, unit_->owners());
        cast_into(piece, view_flat(bytes, piece.scalar_type()));
      });
}

void Exchange::advance(Transport& transport) {
  if (stage_ == Stage::Relaying) {
    if (relay_->advance(transport)) stage_ = Stage::Done;
  } else if (stage_ == Stage::Spreading) {
    finish_spreading();
  } else if (unit_->is_replicated()) {
    fold_and_spread(receive_terms(transport), transport);
  } else if (unit_->replicas() > 1) {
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
  Terms terms(mine.size());
  for (int sender = first; sender < first + unit_->owners(); ++sender) {
    const std::vector<ByteRange> pieces = layouts_[sender].pieces_in_parcel(owner);
    for (std::size_t index = 0; index < terms.size(); ++index) {
      const at::ScalarType dtype = offers_[sender].dtypes[index];
      if (dtype == kUnused) continue;
      terms[index].push_back(sender == transport.rank() ? owned_piece(mine[index], owner, unit_->owners())
                                                        : view_bytes(parcels[sender], pieces[index], dtype));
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
