#include "reduce/relay.h"

#include <ATen/ops/empty.h>

#include "device/bytes.h"
#include "device/fold.h"

namespace isoshard {

at::Tensor partial_sum(const std::vector<at::Tensor>& terms, std::int64_t elements, at::TensorOptions options) {
  at::Tensor sum = at::empty({elements}, options);
  terms.empty() ? fill_with_nothing(sum) : fold_into(terms, {}, {}, sum);
  return sum;
}

Relay::Relay(GroupRef unit, Terms terms, std::vector<at::ScalarType> sum_dtypes,
             std::vector<at::ScalarType> grad_dtypes, GraphStream graph_stream, Communicator& transport)
    : unit_(std::move(unit)),
      terms_(std::move(terms)),
      sum_dtypes_(std::move(sum_dtypes)),
      grad_dtypes_(std::move(grad_dtypes)),
      graph_stream_(graph_stream),
      rank_(transport.rank()) {
  // A sum goes on from the gradient that is there. A mean is added to it at the end.
  if (replica() == 0 && unit_->fold_rule().divisor == 1) {
    const std::vector<at::Tensor> existing = existing_gradients(*unit_);
    for (std::size_t index = 0; index < terms_.size(); ++index) {
      if (sum_dtypes_[index] == kUnused || !existing[index].defined()) continue;
      terms_[index].insert(terms_[index].begin(), unit_->parameters()[index]->flat_rows(existing[index]));
    }
  }
  hand_on(transport);
}

void Relay::hand_on(Communicator& transport) {
  const int owners = unit_->owners();
  const Layout layout = unit_->layout_for(sum_dtypes_);
  const auto bytes = [&](int sender, int receiver) {
    return sender / owners == holder_ && receiver == sender + owners ? layout.parcel_bytes(sender % owners) : 0;
  };
  const auto write = [&](std::size_t index, int /*owner*/, const at::Tensor& piece) {
    const at::Tensor sum = view_flat(piece, sum_dtypes_[index]);
    if (terms_[index].empty()) terms_[index].push_back(partial_sum({}, sum.numel(), sum.options()));
    fold_into(terms_[index], {}, {}, sum);
  };
  transfer_ = transport.send(bytes, unit_->device(), [&](int /*receiver*/, const at::Tensor& parcel) {
    write_parcel(layout, rank_ % owners, write, parcel);
  });
  if (replica() == holder_) terms_.clear();
}

void Relay::share_result(Communicator& transport) {
  const int owners = unit_->owners();
  const std::vector<at::ScalarType>& dtypes = grad_dtypes_;
  const Layout layout = unit_->layout_for(dtypes);
  if (replica() == holder_) {
    const FoldRule rule = unit_->fold_rule();
    const std::vector<at::Tensor> existing = existing_gradients(*unit_);
    results_.resize(terms_.size());
    for (std::size_t index = 0; index < terms_.size(); ++index) {
      if (dtypes[index] == kUnused) continue;
      const Parameter& parameter = *unit_->parameters()[index];
      const bool adds = rule.divisor != 1 && existing[index].defined();
      results_[index] = at::empty({parameter.stored().values.numel()}, terms_[index][0].options().dtype(dtypes[index]));
      fold_into(terms_[index], adds ? parameter.flat_rows(existing[index]) : at::Tensor(), rule, results_[index]);
    }
    terms_.clear();
  }
  const auto bytes = [&](int sender, int receiver) {
    return sender / owners == holder_ && receiver % owners == sender % owners ? layout.parcel_bytes(sender % owners)
                                                                              : 0;
  };
  const auto write = [&](std::size_t index, int /*owner*/, const at::Tensor& piece) {
    cast_into(results_[index], view_flat(piece, dtypes[index]));
  };
  transfer_ = transport.send(bytes, unit_->device(), [&](int /*receiver*/, const at::Tensor& parcel) {
    write_parcel(layout, rank_ % owners, write, parcel);
  });
}

bool Relay::advance(Communicator& transport) {
  const int owner = rank_ % unit_->owners();
  const at::Tensor parcel = std::exchange(transfer_, {})()[holder_ * unit_->owners() + owner];
  const auto pieces_in_parcel = [&](const std::vector<at::ScalarType>& dtypes) {
    const std::vector<ByteRange> ranges = unit_->layout_for(dtypes).pieces_in_parcel(owner);
    std::vector<at::Tensor> pieces(ranges.size());
    for (std::size_t index = 0; index < ranges.size(); ++index) {
      if (dtypes[index] != kUnused) pieces[index] = view_bytes(parcel, ranges[index], dtypes[index]);
    }
    return pieces;
  };
  const int last = unit_->replicas() - 1;
  if (holder_ == last) {
    if (replica() != last) results_ = pieces_in_parcel(grad_dtypes_);
    store_gradients(*unit_, grad_dtypes_, graph_stream_,
                    [&](std::size_t index, const at::Tensor& /*previous*/, const at::Tensor& total) {
                      queue_copy(results_[index], total);
                    });
    return true;
  }
  if (replica() == ++holder_) {
    const std::vector<at::Tensor> sums = pieces_in_parcel(sum_dtypes_);
    for (std::size_t index = 0; index < sums.size(); ++index) {
      if (sums[index].defined()) terms_[index].insert(terms_[index].begin(), sums[index]);
    }
  }
  holder_ == last ? share_result(transport) : hand_on(transport);
  return false;
}

}  // namespace isoshard
