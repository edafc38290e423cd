#include "comm/communicator.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <chrono>
#include <numeric>

#include "device/bytes.h"
#include "device/trace.h"

namespace isoshard {
namespace {

std::vector<std::int64_t> starts_of(const std::vector<std::int64_t>& sizes) {
  std::vector<std::int64_t> starts(sizes.size() + 1);
  std::partial_sum(sizes.begin(), sizes.end(), starts.begin() + 1);
  return starts;
}

class SoloCommunicator final : public Communicator {
 public:
  explicit SoloCommunicator(std::shared_ptr<Meter> meter) : Communicator(0, 1, std::move(meter)) {}

  bool reduces() const override { return true; }
  std::unique_ptr<Communicator> split(const Members& /*members*/) override { return make_solo_communicator(meter()); }

 private:
  Work start_all_gather(const Layout& layout, c10::Device device, const PieceWriter& write,
                        const at::Tensor& /*destination*/) override {
    const at::Tensor whole = allocate_bytes(layout.whole_bytes(), device);
    write(layout.pieces_in_whole(0), whole);
    return Work({whole});
  }

  Work start_all_to_all(const SplitsRef& splits, c10::Device device, const ParcelWriter& write) override {
    const at::Tensor parcel = allocate_bytes(splits->sent.front(), device);
    write(parcel);
    return Work({parcel, {splits, &splits->received_starts}});
  }

  Work start_reduce_scatter(const at::Tensor& parts) override { return Work({parts}); }
  Work start_all_reduce(const at::Tensor& values, Reduction /*reduction*/) override { return Work({values}); }
};

}  // namespace

Splits::Splits(std::vector<std::int64_t> sent, std::vector<std::int64_t> received)
    : sent(std::move(sent)),
      received(std::move(received)),
      sent_starts(starts_of(this->sent)),
      received_starts(starts_of(this->received)) {}

void Meter::catch_up(std::int64_t last_transfer) {
  while (!second_levels.empty() && second_levels.front().first <= last_transfer) {
    const std::function<void()> start = std::move(second_levels.front().second);
    second_levels.pop_front();
    timed_wait(*this, "wait", start);
  }
}

int Communicator::place_in(const Members& members) const {
  return static_cast<int>(std::ranges::find(members, rank_) - members.begin());
}

template <typename Start, typename Blank>
Work Communicator::counted(const Start& start, const Blank& blank) {
  if (is_within_host_) meter_->catch_up();
  const std::int64_t number = ++meter_->transfers_begun;
  Work work = start();
  ++meter_->traffic.transfers;
  if (meter_->journal != nullptr) meter_->journal->push_back(blank());
  return std::move(work).finished_by([meter = meter_, number](Work& inner) {
    meter->catch_up(number);
    Arrival arrival;
    timed_wait(*meter, "wait", [&] { arrival = inner.wait(); });
    return arrival;
  });
}

Work Communicator::all_gather(const Layout& layout, c10::Device device, const PieceWriter& write,
                              const at::Tensor& destination) {
  meter_->traffic.gather_bytes += layout.gather_bytes(rank_);
  const auto write_zeros = [](const std::vector<ByteRange>& pieces, const at::Tensor& buffer) {
    for (const ByteRange& piece : pieces) view_bytes(buffer, piece).zero_();
  };
  return counted([&] { return start_all_gather(layout, device, write, destination); },
                 [&] { return [=, this] { return all_gather(layout, device, write_zeros); }; });
}

Work Communicator::all_to_all(const SplitsRef& splits, c10::Device device, const ParcelWriter& write) {
  meter_->traffic.exchange_bytes += splits->sent_starts.back() - splits->sent[rank_];
  const auto write_zeros = [](const at::Tensor& parcels) { parcels.zero_(); };
  return counted([&] { return start_all_to_all(splits, device, write); },
                 [&] { return [=, this] { return all_to_all(splits, device, write_zeros); }; });
}

Work Communicator::reduce_scatter(const at::Tensor& parts) {
  meter_->traffic.exchange_bytes += static_cast<std::int64_t>(parts.nbytes()) / ranks_ * (ranks_ - 1);
  return counted([&] { return start_reduce_scatter(parts); },
                 [&] {
                   return [this, count = parts.numel(), options = parts.options()] {
                     return reduce_scatter(at::zeros({count}, options));
                   };
                 });
}

Work Communicator::all_reduce(const at::Tensor& values, Reduction reduction) {
  // As in a ring. Integers are a few totals, and no gradient.
  const auto bytes = static_cast<std::int64_t>(values.is_floating_point() ? values.nbytes() : 0);
  meter_->traffic.exchange_bytes += 2 * bytes / ranks_ * (ranks_ - 1);
  return counted([&] { return start_all_reduce(values, reduction); },
                 [&] {
                   return [this, count = values.numel(), options = values.options(), reduction] {
                     return all_reduce(at::zeros({count}, options), reduction);
                   };
                 });
}

void timed_wait(Meter& meter, const char* name, const std::function<void()>& wait) {
  const TraceRange range(name);
  const auto start = std::chrono::steady_clock::now();
  wait();
  meter.traffic.seconds_waiting += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

std::unique_ptr<Communicator> make_solo_communicator(std::shared_ptr<Meter> meter) {
  return std::make_unique<SoloCommunicator>(std::move(meter));
}

}  // namespace isoshard
