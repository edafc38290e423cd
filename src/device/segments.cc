#include "device/segments.h"

#include <ATen/ops/_foreach_copy.h>

#include <cstring>

#include "device/bytes.h"
#include "device/formats.h"

namespace isoshard {
namespace {

// One side of a segment. `view_bytes` checks that it lies within the tensor.
struct Rungs {
  Rungs(const at::Tensor& tensor, const Segment& segment, std::int64_t offset, std::int64_t stride)
      : bytes(view_bytes(tensor, {offset, (segment.count - 1) * stride + segment.bytes})), stride(stride) {}

  at::Tensor bytes;
  std::int64_t stride;
};

void copy_on_cpu(const Segment& segment, const Rungs& from, const Rungs& to) {
  const auto* source = static_cast<const char*>(from.bytes.const_data_ptr());
  auto* target = static_cast<char*>(to.bytes.mutable_data_ptr());
  for (std::int64_t piece = 0; piece < segment.count; ++piece, source += from.stride, target += to.stride) {
    for_each_chunk(segment.bytes,
                   [&](std::int64_t first, std::size_t count) { std::memcpy(target + first, source + first, count); });
  }
}

// A strided copy moves one element at a time, so the elements should be wide.
at::ScalarType widest_word(const Segment& segment, const Rungs& from, const Rungs& to) {
  const std::int64_t bits =
      segment.bytes | from.stride | to.stride | from.bytes.storage_offset() | to.bytes.storage_offset();
  return bits % 8 == 0 ? at::kLong : bits % 4 == 0 ? at::kInt : bits % 2 == 0 ? at::kShort : at::kByte;
}

at::Tensor as_matrix(const Segment& segment, const Rungs& rungs, at::ScalarType word) {
  const auto width = static_cast<std::int64_t>(c10::elementSize(word));
  return view_flat(rungs.bytes, word).as_strided({segment.count, segment.bytes / width}, {rungs.stride / width, 1});
}

void copy_segments(const std::vector<Segment>& segments, const std::vector<at::Tensor>& parameters,
                   const at::Tensor& packed, bool is_packing) {
  std::vector<at::Tensor> sources;
  std::vector<at::Tensor> targets;
  for (const Segment& segment : segments) {
    if (!parameters[segment.parameter].defined()) continue;
    Rungs from(parameters[segment.parameter], segment, segment.offset, segment.stride);
    Rungs to(packed, segment, segment.packed_offset, segment.packed_stride);
    if (!is_packing) std::swap(from, to);
    if (from.bytes.is_cpu() && to.bytes.is_cpu()) {
      copy_on_cpu(segment, from, to);
      continue;
    }
    const at::ScalarType word = widest_word(segment, from, to);
    sources.push_back(as_matrix(segment, from, word));
    targets.push_back(as_matrix(segment, to, word));
  }
  if (!targets.empty()) at::_foreach_copy_(targets, sources);
}

}  // namespace

void pack(const std::vector<Segment>& segments, const std::vector<at::Tensor>& parameters, const at::Tensor& packed) {
  copy_segments(segments, parameters, packed, /*is_packing=*/true);
}

void unpack(const std::vector<Segment>& segments, const at::Tensor& packed, const std::vector<at::Tensor>& parameters) {
  copy_segments(segments, parameters, packed, /*is_packing=*/false);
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
