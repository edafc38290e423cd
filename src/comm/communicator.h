// Moves bytes between ranks. Unless the user asks for that, a transport does no arithmetic, so it changes no bit.
//
// Threading: one thread at a time. Every rank makes the same calls, with the same layouts, in the same order.
// Only waiting for a transfer, and letting go of its buffers, are up to each rank.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "layout/layout.h"

namespace isoshard {

// A peer died, stalled or gave up. The transport is of no more use.
class CommunicationFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline constexpr const char* kAfterFailure = "Look for the first error on the other ranks, then restart the job.";

// Bytes on their way. Calling it waits, and returns buffers that are valid while they are held.
// Call it once, or drop the transfer to do without the result.
using Transfer = std::function<std::vector<at::Tensor>()>;

// Writes the part of a parameter that `owner` owns into a byte tensor of just that size.
// It is called once for each piece that is not empty, before the call that it was given to returns.
using PieceWriter = std::function<void(std::size_t parameter, int owner, const at::Tensor& bytes)>;

// How many bytes one rank sends another. Every rank can answer for any two.
using ParcelSizes = std::function<std::int64_t(int sender, int receiver)>;
// Fills a parcel that is not empty.
using ParcelWriter = std::function<void(int receiver, const at::Tensor& parcel)>;

class Communicator {
 public:
  Communicator(int rank, int ranks, std::int64_t threshold_divisor)
      : rank_(rank), ranks_(ranks), threshold_divisor_(threshold_divisor) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  virtual const char* name() const = 0;

  // A size that all ranks go by, after `Settings::threshold_divisor`.
  std::int64_t threshold(std::int64_t usual) const { return std::max(kAlignment, usual / threshold_divisor_); }
  std::int64_t threshold_divisor() const { return threshold_divisor_; }

  // Whether transfers make progress while this rank computes, so that starting them early pays.
  virtual bool works_in_background() const = 0;

  // Returns every rank's message, by rank. Sizes may differ. It blocks, and stays on the CPU.
  virtual std::vector<std::string> share(const std::string& message) = 0;

  // Ranks form teams of `layout.ranks()` neighbours, in which each writes its own pieces. The result is one buffer,
  // arranged as the layout's whole. What a rank writes to it, no other rank sees.
  virtual Transfer gather(const Layout& layout, c10::Device device, const PieceWriter& write) = 0;

  // The result is the parcels for this rank, by sender, and is read-only. A rank sends itself nothing.
  virtual Transfer send(const ParcelSizes& bytes, c10::Device device, const ParcelWriter& write) = 0;

  // Whether the user has asked for the back end's own sum. Only then may `reduce_scatter` be called.
  virtual bool sums() const { return false; }
  // `parts` has an equal part for each rank. The result is the sum of all ranks' parts for this one, as bytes.
  virtual Transfer reduce_scatter(const at::Tensor& /*parts*/) { return {}; }

  virtual std::int64_t peak_buffer_bytes() const { return 0; }

  // Tells the others, if there is a way, that this rank cannot finish what they are waiting for.
  virtual void give_up() noexcept {}

 private:
  int rank_;
  int ranks_;
  std::int64_t threshold_divisor_;
};

// Each rank sends every other in its team that owner's pieces, in the sender's own layout.
Transfer exchange(Communicator& transport, const std::vector<Layout>& by_sender, c10::Device device,
                  const PieceWriter& write);

// Write into buffers that are arranged as a layout says.
void write_into_whole(const Layout& layout, int owner, const PieceWriter& write, const at::Tensor& whole);
void write_parcel(const Layout& layout, int owner, const PieceWriter& write, const at::Tensor& parcel);

// A group of one, so that callers need no special case.
std::unique_ptr<Communicator> make_solo_communicator();

}  // namespace isoshard
