#include "schedule/broadcast.h"

#include <c10/util/StringUtil.h>

#include <algorithm>

#include "device/bytes.h"
#include "device/fold.h"
#include "device/formats.h"
#include "isoshard/error.h"
#include "schedule/delivery.h"

namespace isoshard {
namespace {

// Bounds the buffers, some of which hold a batch for every rank.
constexpr std::int64_t kBatchBytes = 8 << 20;

// An expanded tensor cannot be written to, and its repeats need not travel.
at::Tensor without_repeats(at::Tensor tensor) {
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

std::vector<std::vector<at::Tensor>> cut_into_batches(const std::vector<at::Tensor>& tensors, std::int64_t most_bytes) {
  std::vector<std::vector<at::Tensor>> batches;
  std::int64_t room = 0;
  for (const at::Tensor& tensor : tensors) {
    const auto bytes = static_cast<std::int64_t>(tensor.nbytes());
    for (ByteRange part; part.end() < bytes; room -= part.size) {
      if (room == 0) {
        batches.emplace_back();
        room = most_bytes;
      }
      part = {part.end(), std::min(room, bytes - part.end())};
      batches.back().push_back(view_bytes(tensor, part));
    }
  }
  return batches;
}

void hand_to_first_rank(const std::vector<at::Tensor>& batch, int source, Network& network) {
  std::vector<Delivery> sent;
  std::vector<Delivery> received;
  for (const at::Tensor& part : batch) {
    if (network.rank() == source) sent.push_back({0, part});
    if (network.rank() == 0) received.push_back({source, part});
  }
  deliver(network, sent, received);
}

// Rank 0 owns all of a parameter that has one row, so gathering such parameters is a broadcast.
void send(const std::vector<at::Tensor>& batch, Network& network) {
  std::vector<Extent> extents;
  extents.reserve(batch.size());
  for (const at::Tensor& part : batch) extents.push_back({1, part.numel()});
  const Layout layout(std::move(extents), network.ranks());
  const auto write = [&](const std::vector<ByteRange>& pieces, const at::Tensor& buffer) {
    std::vector<Cast> copies;
    for (std::size_t index = 0; index < batch.size(); ++index) {
      if (pieces[index].size > 0) copies.push_back({batch[index], view_bytes(buffer, pieces[index])});
    }
    cast_all(copies);
  };
  const at::Tensor whole = network.world().all_gather(layout, batch.front().device(), write).wait().bytes;
  if (network.rank() == 0 || network.is_dry_run()) return;
  std::vector<Cast> copies;
  for (std::size_t index = 0; index < batch.size(); ++index) {
    copies.push_back({view_bytes(whole, layout.in_whole(index)), batch[index]});
  }
  cast_all(copies);
}

}  // namespace

void broadcast(Mesh& mesh, int source, const std::string& purpose, const std::vector<at::Tensor>& tensors) {
  Network& network = mesh.network();
  Coordinator& coordinator = mesh.coordinator();
  if (network.ranks() == 1) return;
  Description description;
  std::vector<at::Tensor> targets;
  std::vector<at::Tensor> dense;
  for (const at::Tensor& tensor : tensors) {
    if (is_subclass(tensor) || tensor.layout() != at::kStrided || tensor.is_meta()) {
      throw Error("in ", purpose, ", tensor ", dense.size(), " is not plain dense memory. Make it a plain tensor.");
    }
    targets.push_back(without_repeats(tensor));
    description.push_back({c10::str("In ", purpose, ", tensor ", dense.size(), " is"),
                           c10::str(dtype_name(tensor.scalar_type()), targets.back().sizes())});
    dense.push_back(targets.back().contiguous());
  }
  description.push_back({c10::str("In ", purpose, ", tensor ", dense.size(), " is"), "absent"});
  description.push_back({c10::str("In ", purpose, ", the source is"), c10::str("rank ", source)});
  const Request request{.purpose = Purpose::Share, .subject = purpose};
  coordinator.agree_on(description, request);

  for (const std::vector<at::Tensor>& batch : cut_into_batches(dense, network.threshold(kBatchBytes))) {
    coordinator.carry_out(request, [&] {
      if (source != 0) hand_to_first_rank(batch, source, network);
      send(batch, network);
    });
  }
  if (network.rank() == source) return;
  // Like the other writes, these move no version counter: an earlier forward may have saved the tensor.
  for (std::size_t index = 0; index < targets.size(); ++index) {
    if (!dense[index].is_same(targets[index])) targets[index].variable_data().copy_(dense[index]);
  }
}

}  // namespace isoshard
