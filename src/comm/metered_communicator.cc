#include "comm/metered_communicator.h"

#include <c10/util/StringUtil.h>

#include <chrono>

#include "device/trace.h"

namespace isoshard {
namespace {

template <typename Wait>
auto count_wait(Traffic& traffic, const char* name, const Wait& wait) {
  const TraceRange range(name);
  const auto start = std::chrono::steady_clock::now();
  auto result = wait();
  traffic.seconds_waiting += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return result;
}

}  // namespace

Traffic MeteredCommunicator::traffic() const {
  Traffic traffic = *traffic_;
  traffic.peak_buffer_bytes = inner_->peak_buffer_bytes();
  return traffic;
}

std::string MeteredCommunicator::place() const {
  return c10::str(traffic_->rounds, ".", transfers_begun_, ".", traffic_->transfers);
}

std::vector<std::string> MeteredCommunicator::share(const std::string& message) {
  ++traffic_->rounds;
  return count_wait(*traffic_, "round", [&] { return inner_->share(message); });
}

Transfer MeteredCommunicator::gather(const Layout& layout, c10::Device device, const PieceWriter& write) {
  ++transfers_begun_;
  traffic_->gather_bytes += layout.gather_bytes(rank() % layout.ranks());
  return timed(inner_->gather(layout, device, write));
}

Transfer MeteredCommunicator::send(const ParcelSizes& bytes, c10::Device device, const ParcelWriter& write) {
  ++transfers_begun_;
  return timed(inner_->send(bytes, device, [&](int receiver, const at::Tensor& parcel) {
    traffic_->exchange_bytes += parcel.numel();
    write(receiver, parcel);
  }));
}

Transfer MeteredCommunicator::reduce_scatter(const at::Tensor& parts) {
  ++transfers_begun_;
  traffic_->exchange_bytes += static_cast<std::int64_t>(parts.nbytes()) / ranks() * (ranks() - 1);
  return timed(inner_->reduce_scatter(parts));
}

Transfer MeteredCommunicator::timed(Transfer transfer) {
  ++traffic_->transfers;
  return [traffic = traffic_, transfer = std::move(transfer)] { return count_wait(*traffic, "wait", transfer); };
}

}  // namespace isoshard
