// The calls of `Engine` that move tensors of the caller's: `broadcast`, `deliver` and `gather`.
#include <ATen/core/functional.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <string>
#include <vector>

#include "comm/network.h"
#include "device/bytes.h"
#include "device/fold.h"
#include "device/formats.h"
#include "isoshard/engine.h"
#include "isoshard/error.h"
#include "schedule/mesh.h"

namespace isoshard {
namespace {

std::int64_t bytes_in(const Delivery& delivery) { return static_cast<std::int64_t>(delivery.tensor.nbytes()); }

std::vector<std::int64_t> bytes_by_peer(const std::vector<Delivery>& deliveries, int ranks) {
  std::vector<std::int64_t> bytes(ranks);
  for (const Delivery& delivery : deliveries) bytes.at(delivery.peer) += aligned(bytes_in(delivery));
  return bytes;
}

// Each one's place among the parcels, which begin at `starts`.
std::vector<at::Tensor> places_in(const at::Tensor& parcels, std::vector<std::int64_t> starts,
                                  const std::vector<Delivery>& deliveries) {
  return c10::fmap(deliveries, [&](const Delivery& delivery) {
    const ByteRange place{starts[delivery.peer], bytes_in(delivery)};
    starts[delivery.peer] += aligned(place.size);
    return view_bytes(parcels, place, delivery.tensor.scalar_type());
  });
}

// Tensors from any rank to any other, in one all-to-all.
void send_deliveries(Network& network, const std::vector<Delivery>& sent, const std::vector<Delivery>& received) {
  const auto splits =
      std::make_shared<Splits>(bytes_by_peer(sent, network.ranks()), bytes_by_peer(received, network.ranks()));
  const auto write = [&](const at::Tensor& parcels) {
    std::vector<Cast> copies;
    for (const at::Tensor& place : places_in(parcels, splits->sent_starts, sent)) {
      copies.push_back({sent[copies.size()].tensor, place});
    }
    cast_all(copies);
  };
  const Arrival arrival = network.world().all_to_all(splits, network.device(), write).wait();
  std::vector<Cast> copies;
  for (const at::Tensor& place : places_in(arrival.bytes, *arrival.starts, received)) {
    copies.push_back({place, received[copies.size()].tensor});
  }
  cast_all(copies);
}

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
  send_deliveries(network, sent, received);
}

// Rank 0 owns all of a parameter that has one row, so gathering such parameters is a broadcast.
void send(const std::vector<at::Tensor>& batch, Network& network) {
  const Layout layout(c10::fmap(batch,
                                [](const at::Tensor& part) {
                                  return Extent{1, part.numel()};
                                }),
                      network.ranks());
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

void Engine::broadcast(const std::string& purpose, const std::vector<at::Tensor>& tensors, int source) const {
  if (source < 0 || source >= ranks()) throw Error("there is no rank ", source, " to copy from. Count from 0.");
  const Mesh::Entry entry(*mesh_);
  entry.require_idle_engine(purpose);
  Network& network = mesh_->network();
  Coordinator& coordinator = mesh_->coordinator();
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

void Engine::deliver(const std::string& purpose, const std::string& plan, const std::vector<Delivery>& sent,
                     const std::vector<Delivery>& received) const {
  const Mesh::Entry entry(*mesh_);
  entry.require_idle_engine(purpose);
  const Request request{.purpose = Purpose::Share, .subject = purpose};
  mesh_->coordinator().agree_on({{"In " + purpose + ", the tensors are", plan}}, request);
  mesh_->coordinator().carry_out(request, [&] { send_deliveries(mesh_->network(), sent, received); });
}

at::Tensor Engine::gather(const at::Tensor& rows, at::IntArrayRef shape, int shards) const {
  const Mesh::Entry entry(*mesh_);
  Coordinator& coordinator = mesh_->coordinator();
  if (shards < 1 || ranks() % shards != 0) {
    throw Error("a tensor cannot have ", shards, " shards on ", ranks(), " ranks. Use a number that divides them.");
  }
  const Layout layout({extent_of(shape, rows.scalar_type())}, shards);
  const bool fits = static_cast<std::int64_t>(rows.nbytes()) == layout.piece_in_whole(0, rank() % shards).size;
  const Request request{.purpose = Purpose::Share, .subject = "the gathering of a whole tensor"};
  coordinator.agree_on({{"A tensor to be gathered is", c10::str(dtype_name(rows.scalar_type()), shape)},
                        {"Its shard is", fits ? "cut as by torch.chunk" : "of another size"}},
                       request);
  if (!fits)
    throw Error("a tensor of shape ", rows.sizes(), " is no shard of ", shape, ". Pass one that is cut alike.");
  at::Tensor whole;
  coordinator.carry_out(request, [&] {
    const auto write = [&](const std::vector<ByteRange>& pieces, const at::Tensor& buffer) {
      cast_into(rows, view_bytes(buffer, pieces.front(), rows.scalar_type()));
    };
    const at::Tensor bytes = mesh_->network().shards(shards).all_gather(layout, rows.device(), write).wait().bytes;
    whole = view_bytes(bytes, layout.in_whole(0), rows.scalar_type()).view(shape).clone();
  });
  return whole;
}

}  // namespace isoshard
