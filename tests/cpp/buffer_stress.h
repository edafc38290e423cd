// Ranks pause at random, keep buffers for different lengths of time, and check that none changes while held.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <deque>
#include <random>
#include <thread>

#include "comm/communicator.h"
#include "device/bytes.h"

namespace isoshard {

inline constexpr int kStressRanks = 3;

inline bool is_filled_with(const at::Tensor& bytes, int value) {
  const auto* data = static_cast<const std::uint8_t*>(bytes.const_data_ptr());
  return std::all_of(data, data + bytes.numel(), [&](std::uint8_t byte) { return byte == value; });
}

inline int mark(int round, int sender, int owner) { return (round * 9 + sender * 3 + owner) % 251; }

inline void stress_buffers(Communicator& communicator, int rounds) {
  const int rank = communicator.rank();
  std::mt19937 common(1);
  std::mt19937 own(rank);
  std::deque<std::pair<at::Tensor, int>> held;
  for (int round = 0; round < rounds; ++round) {
    const auto write = [&](int owner, const at::Tensor& bytes) {
      if (own() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 3000));
      if (bytes.numel() > 0) std::memset(bytes.mutable_data_ptr(), mark(round, rank, owner), bytes.numel());
    };
    const Layout layout({{std::int64_t(common() % 8), std::int64_t(common() % 5000)}}, kStressRanks);
    const auto splits =
        std::make_shared<Splits>(layout.packing({}).parcel_bytes, std::vector(kStressRanks, layout.parcel_bytes(rank)));
    const auto write_piece = [&](auto& pieces, auto& buffer) { write(rank, view_bytes(buffer, pieces.front())); };
    const auto write_parcels = [&](const at::Tensor& parcels) {
      for (int owner = 0; owner < kStressRanks; ++owner) {
        write(owner, view_bytes(parcels, {splits->sent_starts[owner], splits->sent[owner]}));
      }
    };
    const at::Tensor whole = communicator.all_gather(layout, c10::kCPU, write_piece).wait().bytes;
    const Arrival parcels = communicator.all_to_all(splits, c10::kCPU, write_parcels).wait();
    for (int peer = 0; peer < kStressRanks; ++peer) {
      held.emplace_back(view_bytes(whole, layout.piece_in_whole(0, peer)), mark(round, peer, peer));
      held.emplace_back(view_bytes(parcels.bytes, {(*parcels.starts)[peer], splits->received[peer]}),
                        mark(round, peer, rank));
    }
    for (const auto& [bytes, value] : held) ASSERT_TRUE(is_filled_with(bytes, value)) << "in round " << round;
    for (const std::size_t keep = own() % 20; held.size() > keep;) held.pop_front();
  }
}

}  // namespace isoshard
