#include "engine/exchange.h"

#include <ATen/ops/empty_like.h>

#include "tensor/bytes.h"
#include "tensor/fold.h"

namespace isoshard {
namespace {

constexpr at::ScalarType kUnused = at::ScalarType::Undefined;

Layout layout_of(const UnitState& unit, const std::vector<at::ScalarType>& dtypes, int ranks) {
  std::vector<Extent> extents;
  for (std::size_t index = 0; index < dtypes.size(); ++index) {
    const bool is_used = dtypes[index] != kUnused;
    extents.push_back(is_used ? extent_of(unit.parameters()[index]->cut_shape(), dtypes[index]) : Extent{});
  }
  return {std::move(extents), ranks};
}

// As in autograd, a gradient that is there changes in place. A new one gets new memory, since the user may still
// hold the last step's.
at::Tensor destination(const at::Tensor& existing, const Parameter& parameter) {
  if (!existing.defined()) return at::empty_like(parameter.stored().values);
  existing.unsafeGetTensorImpl()->bump_version();
  return existing;
}

}  // namespace

Exchange::Exchange(UnitRef unit, std::vector<at::Tensor> terms, std::vector<Offer> offers, Transport& transport)
    : unit_(std::move(unit)), terms_(std::move(terms)), offers_(std::move(offers)), is_used_(terms_.size()) {
  for (const Offer& offer : offers_) {
    layouts_.push_back(layout_of(*unit_, offer.dtypes, transport.ranks()));
    for (std::size_t index = 0; index < terms_.size(); ++index) {
      if (offer.dtypes[index] != kUnused) is_used_[index] = true;
    }
  }
  ++unit_->stats.exchanges;
  transfer_ = transport.exchange(layouts_, unit_->device(), [&](std::size_t index, int owner, const at::Tensor& bytes) {
    const at::Tensor piece = owned_piece(terms_[index], owner, transport.ranks());
    cast_into(piece, view_flat(bytes, piece.scalar_type()));
  });
}

void Exchange::advance(Transport& transport) {
  if (stage_ == Stage::Spreading) {
    finish_spreading();
    stage_ = Stage::Done;
  } else if (unit_->is_replicated() && transport.ranks() > 1) {
    fold_and_spread(receive_terms(transport), transport);
    stage_ = Stage::Spreading;
  } else {
    fold_shards(receive_terms(transport));
    stage_ = Stage::Done;
  }
}

std::vector<std::vector<at::Tensor>> Exchange::receive_terms(const Transport& transport) {
  const std::vector<at::Tensor> parcels = std::exchange(transfer_, {})();
  const std::vector<at::Tensor> mine = std::exchange(terms_, {});
  std::vector<std::vector<at::Tensor>> terms(mine.size());
  for (int sender = 0; sender < transport.ranks(); ++sender) {
    const std::vector<ByteRange> pieces = layouts_[sender].pieces_in_parcel(transport.rank());
    for (std::size_t index = 0; index < terms.size(); ++index) {
      const at::ScalarType dtype = offers_[sender].dtypes[index];
      if (dtype == kUnused) continue;
      terms[index].push_back(sender == transport.rank() ? owned_piece(mine[index], sender, transport.ranks())
                                                        : view_bytes(parcels[sender], pieces[index], dtype));
    }
  }
  return terms;
}

void Exchange::fold_shards(const std::vector<std::vector<at::Tensor>>& terms) {
  const std::vector<at::Tensor> existing = unit_->store().gradients();
  std::vector<at::Tensor> totals(terms.size());
  for (std::size_t index = 0; index < terms.size(); ++index) {
    if (!is_used_[index]) continue;
    const at::Tensor& total = totals[index] = destination(existing[index], *unit_->parameters()[index]);
    const at::Tensor rows = view_flat(total.contiguous(), total.scalar_type());
    fold_into(terms[index], existing[index].defined() ? rows : at::Tensor(), unit_->fold_rule(), rows);
    if (!total.is_contiguous()) total.copy_(rows.view(total.sizes()));
  }
  unit_->store().set_gradients(totals);
}

void Exchange::fold_and_spread(const std::vector<std::vector<at::Tensor>>& terms, Transport& transport) {
  const std::vector<at::Tensor> existing = unit_->store().gradients();
  std::vector<at::ScalarType> dtypes;
  for (std::size_t index = 0; index < terms.size(); ++index) {
    dtypes.push_back(is_used_[index] ? unit_->parameters()[index]->stored().values.scalar_type() : kUnused);
  }
  layouts_ = {layout_of(*unit_, dtypes, transport.ranks())};
  transfer_ =
      transport.gather(layouts_.front(), unit_->device(), [&](std::size_t index, int owner, const at::Tensor& bytes) {
        const at::Tensor previous = existing[index].defined()
                                        ? owned_piece(existing[index].contiguous(), owner, transport.ranks())
                                        : at::Tensor();
        fold_into(terms[index], previous, unit_->fold_rule(), view_flat(bytes, dtypes[index]));
      });
}

void Exchange::finish_spreading() {
  const at::Tensor whole = std::exchange(transfer_, {})().front();
  const std::vector<at::Tensor> existing = unit_->store().gradients();
  std::vector<at::Tensor> totals(existing.size());
  for (std::size_t index = 0; index < totals.size(); ++index) {
    if (!is_used_[index]) continue;
    const Parameter& parameter = *unit_->parameters()[index];
    const at::Tensor rows =
        view_bytes(whole, layouts_.front().in_whole(index), parameter.stored().values.scalar_type());
    totals[index] = destination(existing[index], parameter).copy_(rows.view(parameter.stored().shape));
  }
  unit_->store().set_gradients(totals);
}

}  // namespace isoshard
