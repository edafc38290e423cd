#include "device/segments.h"

#include <ATen/ops/_chunk_cat.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/split_with_sizes_copy.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "device/bytes.h"
#include "device/launcher.h"

namespace isoshard {
namespace {

// One side of a segment. `view_bytes` checks that it lies within the tensor.
struct StridedBytes {
  StridedBytes(const at::Tensor& tensor, const Segment& segment, std::int64_t offset, std::int64_t stride)
      : bytes(view_bytes(tensor, {offset, (segment.count - 1) * stride + segment.bytes})), stride(stride) {}

  at::Tensor bytes;
  std::int64_t stride;
};

// Where it comes from, and where it goes.
std::pair<StridedBytes, StridedBytes> sides_of(const Segment& segment, const std::vector<at::Tensor>& parameters,
                                               const at::Tensor& packed, bool is_packing) {
  StridedBytes loose(parameters[segment.parameter], segment, segment.offset, segment.stride);
  StridedBytes in_parcels(packed, segment, segment.packed_offset, segment.packed_stride);
  return is_packing ? std::pair(std::move(loose), std::move(in_parcels))
                    : std::pair(std::move(in_parcels), std::move(loose));
}

void copy_on_cpu(const Segment& segment, const StridedBytes& from, const StridedBytes& to) {
  const auto* source = static_cast<const char*>(from.bytes.const_data_ptr());
  auto* target = static_cast<char*>(to.bytes.mutable_data_ptr());
  for (std::int64_t piece = 0; piece < segment.count; ++piece, source += from.stride, target += to.stride) {
    for_each_chunk(segment.bytes,
                   [&](std::int64_t first, std::size_t count) { std::memcpy(target + first, source + first, count); });
  }
}

// A strided copy moves one element at a time, so the elements should be wide.
at::ScalarType widest_word(const Segment& segment, const StridedBytes& from, const StridedBytes& to) {
  const std::int64_t bits =
      segment.bytes | from.stride | to.stride | from.bytes.storage_offset() | to.bytes.storage_offset();
  return bits % 8 == 0 ? at::kLong : bits % 4 == 0 ? at::kInt : bits % 2 == 0 ? at::kShort : at::kByte;
}

at::Tensor as_matrix(const Segment& segment, const StridedBytes& side, at::ScalarType word) {
  const auto width = static_cast<std::int64_t>(c10::elementSize(word));
  return view_flat(side.bytes, word).as_strided({segment.count, segment.bytes / width}, {side.stride / width, 1});
}

// Segments that lie side by side in the same parcels.
struct Parcels {
  std::vector<Segment> segments;

  // Whether the parcels hold nothing else, and each parameter's pieces follow one another.
  bool are_filled() const {
    const std::int64_t end = segments.back().packed_offset + aligned(segments.back().bytes);
    return segments.front().packed_offset % kAlignment == 0 &&
           end == segments.front().packed_offset + segments.front().packed_stride &&
           std::ranges::all_of(segments, [](const Segment& s) { return s.stride == s.bytes; });
  }
};

// As a matrix with a row for each parcel, these are joined or split by one operator. Scratch stands for the padding.
void copy_parcels(const Parcels& parcels, const std::vector<at::Tensor>& parameters, const at::Tensor& packed,
                  bool is_packing) {
  const Segment& first = parcels.segments.front();
  const auto matrix = [&](const at::Tensor& memory, std::int64_t offset, std::int64_t row_bytes) {
    return view_bytes(memory, {offset, first.count * row_bytes}).view({first.count, row_bytes});
  };
  std::vector<at::Tensor> columns;
  std::vector<std::int64_t> widths;
  for (const Segment& segment : parcels.segments) {
    columns.push_back(matrix(parameters[segment.parameter], segment.offset, widths.emplace_back(segment.bytes)));
    const std::int64_t padding = aligned(segment.bytes) - segment.bytes;
    if (padding > 0)
      columns.push_back(allocate({first.count, widths.emplace_back(padding)}, at::kByte, packed.device()));
  }
  at::Tensor all = matrix(packed, first.packed_offset, first.packed_stride);
  if (is_packing) {
    at::_chunk_cat_out(all, columns, 0, first.count);
  } else {
    at::split_with_sizes_copy_out(columns, all, widths, 1);
  }
}

void copy_with_operators(const std::vector<Segment>& segments, const std::vector<at::Tensor>& parameters,
                         const at::Tensor& packed, bool is_packing) {
  std::vector<Parcels> runs;
  for (const Segment& segment : segments) {
    const auto run = std::ranges::find_if(runs, [&](const Parcels& other) {
      const Segment& last = other.segments.back();
      return last.count == segment.count && last.packed_stride == segment.packed_stride &&
             last.packed_offset + aligned(last.bytes) == segment.packed_offset;
    });
    (run == runs.end() ? runs.emplace_back() : *run).segments.push_back(segment);
  }
  // A `foreach` call is one launch only if all of its tensors are dense and of one dtype.
  std::map<bool, std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>> by_density;
  for (const Parcels& run : runs) {
    if (run.segments.front().count > 1 && run.are_filled()) {
      copy_parcels(run, parameters, packed, is_packing);
      continue;
    }
    for (const Segment& segment : run.segments) {
      const auto [from, to] = sides_of(segment, parameters, packed, is_packing);
      const at::ScalarType word = segment.count == 1 ? at::kByte : widest_word(segment, from, to);
      auto& [sources, targets] = by_density[segment.count == 1];
      sources.push_back(segment.count == 1 ? from.bytes : as_matrix(segment, from, word));
      targets.push_back(segment.count == 1 ? to.bytes : as_matrix(segment, to, word));
    }
  }
  for (const auto& [is_dense, copies] : by_density) at::_foreach_copy_(copies.second, copies.first);
}

void copy_segments(const std::vector<Segment>& segments, const std::vector<at::Tensor>& parameters,
                   const at::Tensor& packed, bool is_packing) {
  Launches<cuda::Copy> launches(packed.device(), {});
  std::vector<Segment> others;
  for (const Segment& segment : segments) {
    if (!parameters[segment.parameter].defined()) continue;
    const auto [from, to] = sides_of(segment, parameters, packed, is_packing);
    if (from.bytes.is_cpu() && to.bytes.is_cpu()) {
      copy_on_cpu(segment, from, to);
    } else if (launches && from.bytes.device() == to.bytes.device()) {
      launches.add(
          cuda::Copy::Row{static_cast<const char*>(from.bytes.const_data_ptr()),
                          static_cast<char*>(to.bytes.mutable_data_ptr()), segment.bytes, from.stride, to.stride},
          segment.count * cuda::blocks_for(segment.bytes, cuda::Copy::kBlockBytes));
    } else {
      others.push_back(segment);
    }
  }
  launches.launch();
  copy_with_operators(others, parameters, packed, is_packing);
}

}  // namespace

void pack(const std::vector<Segment>& segments, const std::vector<at::Tensor>& parameters, const at::Tensor& packed) {
  copy_segments(segments, parameters, packed, /*is_packing=*/true);
}

void unpack(const std::vector<Segment>& segments, const at::Tensor& packed, const std::vector<at::Tensor>& parameters) {
  copy_segments(segments, parameters, packed, /*is_packing=*/false);
}

std::vector<at::Tensor> parameters_in(const at::Tensor& whole, const Layout& layout) {
  std::vector<at::Tensor> parameters;
  parameters.reserve(layout.parameters());
  for (std::size_t index = 0; index < layout.parameters(); ++index) {
    parameters.push_back(view_bytes(whole, layout.in_whole(index)));
  }
  return parameters;
}

void copy_pieces(const at::Tensor& from, const std::vector<ByteRange>& from_pieces, const at::Tensor& to,
                 const std::vector<ByteRange>& to_pieces) {
  std::vector<Segment> segments;
  for (std::size_t index = 0; index < from_pieces.size(); ++index) {
    const ByteRange& piece = from_pieces[index];
    if (piece.size > 0) segments.push_back({0, piece.size, 1, piece.offset, 0, to_pieces[index].offset, 0});
  }
  pack(segments, {from}, to);
}

}  // namespace isoshard
