#include "isoshard/gradient_dump.h"

#include <ATen/core/functional.h>
#include <ATen/ops/view_as_real.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>

#include "isoshard/error.h"
#include "isoshard/precision.h"
#include "kernels/hash.h"
#include "parity/json.h"

namespace isoshard {
namespace {

constexpr const char* kFormatVersion = "1";
constexpr std::int64_t kHashedAtOnce = 1 << 18;

std::string safetensors_name(at::ScalarType dtype, const std::string& parameter) {
  switch (dtype) {
    case at::kDouble: return "F64";
    case at::kFloat: return "F32";
    case at::kBFloat16: return "BF16";
    case at::kHalf: return "F16";
    case at::kComplexFloat: return "C64";
    default:
      throw Error("the gradient of '", parameter, "' is ", dtype_name(dtype),
                  ", which safetensors cannot hold. Dump a part of the model that does not have it.");
  }
}

std::string dtype_or_null(std::optional<at::ScalarType> dtype) {
  return dtype ? json::text(dtype_name(*dtype)) : "null";
}

// Whether nothing is there, or an empty file, or an earlier dump.
bool is_replaceable(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!is_regular_file(path, ignored)) return !exists(symlink_status(path, ignored));
  const std::string mark = R"({"__metadata__":{"isoshard_gradients_version")";
  std::string start(mark.size(), ' ');
  std::ifstream file(path, std::ios::binary);
  file.seekg(sizeof(std::uint64_t)).read(start.data(), std::ssize(start));  // Past the header's length.
  return start == mark || file_size(path, ignored) == 0;
}

std::string object_of(const std::map<std::string, std::string>& texts) {
  return json::object(
      c10::fmap(texts, [](const auto& each) { return json::member(each.first, json::text(each.second)); }));
}

}  // namespace

std::map<std::string, std::string> weight_hashes(const at::Tensor& weight) {
  const at::Tensor values = (weight.is_complex() ? at::view_as_real(weight.detach()) : weight.detach()).reshape(-1);
  std::map<std::string, std::string> hashes;
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
    std::uint64_t hash = 1;
    for (std::int64_t first = 0; first < values.numel(); first += kHashedAtOnce) {
      const at::Tensor part =
          values.slice(0, first, first + kHashedAtOnce).to(at::kFloat).to(dtype).to(at::kCPU, at::kFloat).contiguous();
      for (const float value : at::ArrayRef(part.const_data_ptr<float>(), part.numel())) {
        hash = mix_into(hash, std::bit_cast<std::uint32_t>(value));
      }
    }
    hashes[dtype_name(dtype)] = c10::str(std::hex, hash);
  }
  return hashes;
}

GradientDump::GradientDump(std::filesystem::path path, DumpedRun run) : path_(std::move(path)), run_(std::move(run)) {
  if (is_directory(path_)) throw Error("", path_, " is a folder. Give the name of a file, such as a.safetensors.");
  if (!is_replaceable(path_)) throw Error("", path_, " exists, and is not a dump of gradients. Give a new file.");
  std::error_code ignored;  // Opening the file then fails, with the reason.
  if (is_symlink(path_, ignored)) path_ = canonical(path_);
  create_directories(path_.parent_path(), ignored);
  scratch_ = path_.parent_path() / c10::str(".isoshard-", std::hex, std::random_device()(), std::random_device()());
  file_.open(scratch_, std::ios::binary);
  require_written();
}

GradientDump::~GradientDump() {
  std::error_code ignored;
  remove(scratch_, ignored);
}

void GradientDump::describe(const DumpedParameter& parameter, const at::Tensor& weight) {
  using json::member;
  const std::string& name = parameter.names.at(0);
  const std::string hashes = weight.defined() ? object_of(weight_hashes(weight)) : "{}";
  const std::vector<std::string> facts{
      member("names", json::texts(parameter.names)), member("layer", json::text(parameter.layer)),
      member("stored_dtype", dtype_or_null(weight.defined() ? std::optional(weight.scalar_type()) : std::nullopt)),
      member("compute_dtype", dtype_or_null(parameter.compute_dtype)), member("weight_hashes", hashes)};
  descriptions_.push_back(json::object(facts));
  if (parameter.gradient_dtype) unwritten_[name] = {name, *parameter.gradient_dtype, weight.sizes().vec()};
}

void GradientDump::write_header() {
  using json::member;
  const std::string facts = json::object(
      {member("ranks", std::to_string(run_.ranks)), member("wrapper", json::text(run_.wrapper)),
       member("torch", json::text(run_.torch)), member("hardware", object_of(run_.hardware)),
       member("layers", json::texts(run_.layers)), member("parameters", '[' + c10::Join(",", descriptions_) + ']')});
  std::vector<std::string> members{
      member("__metadata__", json::object({member("isoshard_gradients_version", json::text(kFormatVersion)),
                                           member("isoshard_gradients", json::text(facts))}))};
  // The widest first, which aligns every tensor without padding.
  std::vector<Place*> places;
  for (auto& entry : unwritten_) places.push_back(&entry.second);
  std::stable_sort(places.begin(), places.end(),
                   [](const Place* a, const Place* b) { return elementSize(a->dtype) > elementSize(b->dtype); });
  std::int64_t end = 0;
  for (Place* place : places) {
    place->offset = end;
    end += c10::multiply_integers(place->shape) * static_cast<std::int64_t>(elementSize(place->dtype));
    members.push_back(
        member(place->name, json::object({member("dtype", json::text(safetensors_name(place->dtype, place->name))),
                                          member("shape", json::numbers(place->shape)),
                                          member("data_offsets", json::numbers({place->offset, end}))})));
  }
  std::string header = json::object(members);
  header.resize((header.size() + 7) / 8 * 8, ' ');
  static_assert(std::endian::native == std::endian::little);
  const std::uint64_t size = header.size();
  file_.write(reinterpret_cast<const char*>(&size), sizeof(size)) << header;
  data_start_ = static_cast<std::int64_t>(sizeof(size) + size);
}

void GradientDump::write(const std::string& name, const at::Tensor& gradient) {
  if (data_start_ == 0) write_header();
  const auto place = unwritten_.extract(name);
  if (!place || gradient.scalar_type() != place.mapped().dtype || gradient.sizes() != place.mapped().shape) {
    throw Error("the gradient of '", name, "' is not as it was described. Describe it first, and write it once.");
  }
  const at::Tensor bytes = gradient.detach().cpu().resolve_conj().contiguous();
  file_.seekp(data_start_ + place.mapped().offset);
  file_.write(static_cast<const char*>(bytes.const_data_ptr()), static_cast<std::streamsize>(bytes.nbytes()));
  require_written();
}

void GradientDump::finish() {
  if (data_start_ == 0) throw Error("no parameter has a gradient. Dump after the backward, and before zero_grad.");
  if (!unwritten_.empty()) throw Error("the gradient of '", unwritten_.begin()->first, "' was never written.");
  file_.close();
  require_written();
  rename(scratch_, path_);
}

void GradientDump::require_written() {
  if (!file_) throw Error("could not write ", path_, ": ", std::strerror(errno), ". Give a place that has room.");
}

}  // namespace isoshard
