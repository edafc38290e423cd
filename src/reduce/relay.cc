#include "reduce/relay.h"

#include "device/bytes.h"
#include "device/segments.h"

namespace isoshard {

void sum_into(const Pieces& terms, const std::vector<at::Tensor>& sums) {
  std::vector<FoldJob> jobs;
  for (std::size_t index = 0; index < sums.size(); ++index) {
    if (!sums[index].defined()) continue;
    terms[index].empty() ? fill_negative_zero(sums[index]) : jobs.push_back({terms[index], {}, sums[index]});
  }
  fold_all(jobs, {});
}

Relay::Relay(GroupRef group, Pieces terms, std::vector<at::ScalarType> sum_dtypes,
             std::vector<at::ScalarType> grad_dtypes, Communicator& replicas)
    : group_(std::move(group)),
      terms_(std::move(terms)),
      sum_dtypes_(std::move(sum_dtypes)),
      grad_dtypes_(std::move(grad_dtypes)),
      replicas_(replicas) {
  // A sum goes on from the gradient that is there. A mean is added to it at the end.
  if (holds() && group_->fold_rule().divisor == 1) {
    const std::vector<at::Tensor> existing = existing_gradients(*group_);
    for (std::size_t index = 0; index < terms_.size(); ++index) {
      if (sum_dtypes_[index] == kUnused || !existing[index].defined()) continue;
      terms_[index].insert(terms_[index].begin(), group_->parameters()[index]->flat_rows(existing[index]));
    }
  }
  hand_on();
}

SplitsRef Relay::splits_for(const std::vector<at::ScalarType>& dtypes, int first, int end) const {
  const std::int64_t bytes = group_->layouts().among_owners(dtypes).parcel_bytes(owner());
  std::vector<std::int64_t> sent(replicas_.ranks());
  std::vector<std::int64_t> received(replicas_.ranks());
  if (holds()) std::fill(sent.begin() + first, sent.begin() + end, bytes);
  if (first <= replicas_.rank() && replicas_.rank() < end) received[holder_] = bytes;
  return std::make_shared<Splits>(std::move(sent), std::move(received));
}

std::vector<at::Tensor> Relay::pieces_of(const at::Tensor& buffer, std::int64_t start,
                                         const std::vector<at::ScalarType>& dtypes) const {
  const Layout layout = group_->layouts().among_owners(dtypes);
  std::vector<at::Tensor> pieces(dtypes.size());
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    const ByteRange piece = layout.pieces_in_parcel(owner())[index];
    if (dtypes[index] != kUnused) pieces[index] = view_bytes(buffer, {start + piece.offset, piece.size}, dtypes[index]);
  }
  return pieces;
}

void Relay::hand_on() {
  hop_ = replicas_.all_to_all(splits_for(sum_dtypes_, holder_ + 1, holder_ + 2), group_->device(),
                              [&](const at::Tensor& parcel) {
                                if (holds()) sum_into(std::exchange(terms_, {}), pieces_of(parcel, 0, sum_dtypes_));
                              });
}

void Relay::share_result() {
  std::vector<Segment> copies;
  const SplitsRef splits = splits_for(grad_dtypes_, 0, holder_);
  if (holds()) {
    const FoldRule rule = group_->fold_rule();
    const std::vector<at::Tensor> existing = existing_gradients(*group_);
    const at::Tensor parcel = allocate_bytes(splits->sent.front(), group_->device());
    results_ = pieces_of(parcel, 0, grad_dtypes_);
    std::vector<FoldJob> jobs;
    for (std::size_t index = 0; index < results_.size(); ++index) {
      if (!results_[index].defined()) continue;
      const bool adds = rule.divisor != 1 && existing[index].defined();
      const at::Tensor previous = adds ? group_->parameters()[index]->flat_rows(existing[index]) : at::Tensor();
      jobs.push_back({std::move(terms_[index]), previous, results_[index]});
      const auto bytes = static_cast<std::int64_t>(results_[index].nbytes());
      const std::int64_t offset = results_[index].storage_offset() * results_[index].element_size();
      if (bytes > 0) copies.push_back({index, bytes, holder_, 0, 0, offset, parcel.numel()});
    }
    fold_all(jobs, rule);
  }
  hop_ = replicas_.all_to_all(splits, group_->device(),
                              [&](const at::Tensor& parcels) { pack(copies, results_, parcels); });
}

void Relay::advance() {
  const Arrival arrival = hop_.wait();
  const std::int64_t start = (*arrival.starts)[holder_++];
  if (holds()) {
    const std::vector<at::Tensor> sums = pieces_of(arrival.bytes, start, sum_dtypes_);
    for (std::size_t index = 0; index < sums.size(); ++index) {
      if (sums[index].defined()) terms_[index].insert(terms_[index].begin(), sums[index]);
    }
  }
  is_at_last_hop() ? share_result() : hand_on();
}

std::vector<at::Tensor> Relay::wait_for_result() {
  const Arrival arrival = hop_.wait();
  return holds() ? results_ : pieces_of(arrival.bytes, (*arrival.starts)[holder_], grad_dtypes_);
}

}  // namespace isoshard
