// Moves bytes among some ranks. Unless the user asks for that, it does no arithmetic on floats, so it changes no bit.
//
// Threading: one thread at a time. Every rank makes the same calls in the same order, each on its own subgroup. Only
// waiting, and letting go of buffers, are up to each rank.
#pragma once

#include <ATen/core/Tensor.h>

#include <deque>
#include <functional>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "comm/control.h"
#include "comm/work.h"
#include "isoshard/traffic.h"
#include "layout/layout.h"

namespace isoshard {

// The sizes of one rank's parcels in an all-to-all, by peer. Each list of parcels lies end to end in one buffer.
struct Splits {
  Splits(std::vector<std::int64_t> sent, std::vector<std::int64_t> received);

  std::vector<std::int64_t> sent;
  std::vector<std::int64_t> received;
  // Of each parcel, and then of the end.
  std::vector<std::int64_t> sent_starts;
  std::vector<std::int64_t> received_starts;
};
using SplitsRef = std::shared_ptr<const Splits>;

// Each is called once, before the collective starts.
using PieceWriter = std::function<void(const std::vector<ByteRange>& pieces, const at::Tensor& buffer)>;
using ParcelWriter = std::function<void(const at::Tensor& parcels)>;

enum class Reduction : std::uint8_t { Sum, Maximum };

// Starts a collective like an earlier one, with zeros for contents.
using BlankTransfer = std::function<Work()>;

// What a rank's communicators share.
struct Meter {
  Traffic traffic;
  std::int64_t transfers_begun = 0;
  // While it is set, each collective is noted there.
  std::vector<BlankTransfer>* journal = nullptr;

  // Gathers that are crossing between hosts, by their numbers among the transfers. Each call waits for one, and starts
  // to share it within the host. The other ranks there need that even if this one does not, and in the same order. So a
  // rank catches up before it waits for anything later, and before any other transfer within its host.
  std::deque<std::pair<std::int64_t, std::function<void()>>> second_levels;
  void catch_up(std::int64_t last_transfer = std::numeric_limits<std::int64_t>::max());
};

// The ranks of a communicator that form a subgroup of it, in ascending order.
using Members = std::vector<int>;

class Communicator {
 public:
  Communicator(int rank, int ranks, std::shared_ptr<Meter> meter)
      : rank_(rank), ranks_(ranks), meter_(std::move(meter)) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }

  // Each rank writes its own pieces. The result is arranged as the layout's whole. What a rank writes to that, no
  // other rank sees. If `destination` is defined, the wait may put the result there.
  Work all_gather(const Layout& layout, c10::Device device, const PieceWriter& write,
                  const at::Tensor& destination = {});

  // The result is read-only.
  Work all_to_all(const SplitsRef& splits, c10::Device device, const ParcelWriter& write);

  // Whether the next two can be called. The back end chooses the order of their sums.
  virtual bool reduces() const { return false; }
  // `parts` has an equal part for each rank. The result is the sum of all ranks' parts for this one.
  Work reduce_scatter(const at::Tensor& parts);
  // In place.
  Work all_reduce(const at::Tensor& values, Reduction reduction);

  // Collective. Makes the back end open now the connections that an all-to-all needs. It counts as no transfer.
  virtual void connect_pairs(c10::Device /*device*/) {}

  // Collective. Every rank is in one subgroup.
  virtual std::unique_ptr<Communicator> split(const Members& members) = 0;

  // Its collectives run on a wider group's, with empty parcels.
  virtual bool is_embedded() const { return false; }
  void note_within_host() { is_within_host_ = true; }

  virtual std::int64_t peak_buffer_bytes() const { return 0; }

  // Ends the others' waits for this rank, if there is a way.
  virtual void give_up() noexcept {}

 protected:
  const std::shared_ptr<Meter>& meter() const { return meter_; }
  bool is_within_host() const { return is_within_host_; }
  int place_in(const Members& members) const;

 private:
  // Its two levels count as one transfer.
  friend class TwoLevelCommunicator;

  virtual Work start_all_gather(const Layout& layout, c10::Device device, const PieceWriter& write,
                                const at::Tensor& destination) = 0;
  virtual Work start_all_to_all(const SplitsRef& splits, c10::Device device, const ParcelWriter& write) = 0;
  virtual Work start_reduce_scatter(const at::Tensor& /*parts*/) { return {}; }
  virtual Work start_all_reduce(const at::Tensor& /*values*/, Reduction /*reduction*/) { return {}; }

  template <typename Start, typename Blank>
  Work counted(const Start& start, const Blank& blank);

  int rank_;
  int ranks_;
  std::shared_ptr<Meter> meter_;
  bool is_within_host_ = false;
};

// Runs a wait, and adds its time to the meter and to a profiler's trace.
void timed_wait(Meter& meter, const char* name, const std::function<void()>& wait);

// A group of one, so that callers need no special case.
std::unique_ptr<Communicator> make_solo_communicator(std::shared_ptr<Meter> meter = std::make_shared<Meter>());

}  // namespace isoshard
