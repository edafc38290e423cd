#include "libtorch/archive.h"

#include <caffe2/serialize/inline_container.h>
#include <fcntl.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/import_read.h>
#include <torch/csrc/jit/serialization/pickler.h>
#include <torch/csrc/jit/serialization/unpickler.h>

#include <fstream>
#include <sstream>
#include <stdexcept>

#include "comm/descriptor.h"
#include "isoshard/error.h"
#include "kernels/hash.h"

namespace isoshard {
namespace {

using torch::serialize::OutputArchive;

struct NeedsCode : std::runtime_error {
  explicit NeedsCode(const std::string& class_name) : std::runtime_error(class_name) {}
};

Archive tree_of(const torch::jit::Module& module) {
  Archive archive;
  for (const auto& attribute : module.named_attributes(/*recurse=*/false)) {
    if (attribute.value.isModule()) {
      archive.folders[attribute.name] = tree_of(attribute.value.toModule());
    } else if (attribute.name != "training" && attribute.name != "_is_full_backward_hook") {
      archive.values[attribute.name] = attribute.value;
    }
  }
  return archive;
}

// A name goes between quotes in the archive's TorchScript, as it is. One from a file must not end them.
const std::string& quotable(const std::string& name) {
  if (name.find_first_of("\"\\\n\r") == std::string::npos) return name;
  throw Error("the checkpoint has a name with a quote, a backslash or a line break, ", name, ". Rename it.");
}

void fill(const Archive& archive, OutputArchive& output) {
  for (const auto& [key, value] : archive.values) output.write(quotable(key), value);
  for (const auto& [key, folder] : archive.folders) {
    OutputArchive nested(output.compilation_unit());
    fill(folder, nested);
    output.write(quotable(key), nested);
  }
}

Archive tree_of(const c10::impl::GenericDict& dictionary) {
  Archive archive;
  for (const auto& item : dictionary) {
    const std::string& key = item.key().toStringRef();
    if (item.value().isGenericDict() && key != kExtra) {
      archive.folders[key] = tree_of(item.value().toGenericDict());
    } else {
      archive.values[key] = item.value();
    }
  }
  return archive;
}

c10::IValue dictionary_of(const Archive& archive) {
  c10::impl::GenericDict dictionary(c10::StringType::get(), c10::AnyType::get());
  for (const auto& [key, value] : archive.values) dictionary.insert(key, value);
  for (const auto& [key, folder] : archive.folders) dictionary.insert(key, dictionary_of(folder));
  return dictionary;
}

// `torch::pickle_save` would copy every tensor, and add type tags that `weights_only` refuses.
void pickle_to(const Archive& archive, std::ostream& stream) {
  std::string pickled;
  torch::jit::Pickler pickler([&](const char* data, std::size_t size) { pickled.append(data, size); }, nullptr, nullptr,
                              nullptr, nullptr, /*tag_aggregates=*/false);
  pickler.protocol();
  pickler.pushIValue(dictionary_of(archive));
  pickler.stop();
  // Torch's writer may abort the process when a write fails, so the stream alone keeps the failure.
  caffe2::serialize::PyTorchStreamWriter writer([&](const void* data, std::size_t size) {
    stream.write(static_cast<const char*>(data), static_cast<std::streamsize>(size));
    return size;
  });
  writer.writeRecord("data.pkl", pickled.data(), pickled.size());
  std::size_t number = 0;
  for (const at::Tensor& tensor : pickler.tensorData()) {
    const torch::jit::WriteableTensorData data = torch::jit::getWriteableTensorData(tensor);
    writer.writeRecord("data/" + std::to_string(number++), data.data(), data.sizeInBytes());
  }
  writer.writeEndOfFile();
}

// `torch::jit::load` would compile the archive's classes and run their `__setstate__`. Here the code is never read: an
// object is only a holder, whose one slot has its attributes.
c10::IValue unpickle(caffe2::serialize::PyTorchStreamReader& reader, bool may_hold_modules) {
  const auto unit = std::make_shared<torch::jit::CompilationUnit>();
  const auto type_named = [&](const c10::QualifiedName& name) {
    const std::string& text = name.qualifiedName();
    // Torch also asks for the types of containers.
    if (text.starts_with("List[") || text.starts_with("Dict[")) {
      return c10::StrongTypePtr(unit, torch::jit::Unpickler::defaultTypeParser(text));
    }
    if (!may_hold_modules || name.atoms().front() != "__torch__") throw NeedsCode(text);
    return c10::StrongTypePtr(unit, c10::ClassType::create(name, unit));
  };
  const auto holder_of = [](const c10::StrongTypePtr& type, c10::IValue attributes) {
    if (!attributes.isGenericDict()) throw NeedsCode(type.type_->annotation_str());
    auto holder = c10::ivalue::Object::create(type, 1);
    holder->setSlot(0, std::move(attributes));
    return holder;
  };
  return torch::jit::readArchiveAndTensors("data", "", "", type_named, holder_of, c10::Device(c10::kCPU), reader);
}

void add_tensors(const c10::IValue& module, const std::string& prefix, Archive& model) {
  for (const auto& item : module.toObjectRef().getSlot(0).toGenericDict()) {
    const std::string name = prefix + item.key().toStringRef();
    if (item.value().isObject()) add_tensors(item.value(), name + '.', model);
    if (item.value().isTensor()) model.values[name] = item.value();
  }
}

Archive read_file(const std::string& path) {
  caffe2::serialize::PyTorchStreamReader reader(path);
  const bool is_from_torch_save = reader.hasRecord("constants.pkl");
  const c10::IValue saved = unpickle(reader, is_from_torch_save);
  if (!is_from_torch_save) return tree_of(saved.toGenericDict());
  for (const std::string& record : reader.getAllRecords()) {
    if (!record.ends_with(".py")) continue;
    // Without such a method's work, the attributes may not be the weights.
    const auto [source, size] = reader.getRecord(record);
    if (std::string_view(static_cast<const char*>(source.get()), size).find("def __setstate__") != std::string::npos) {
      throw NeedsCode("a class with a __setstate__ in " + record);
    }
  }
  Archive archive;
  add_tensors(saved, "", archive.folders[kModel]);
  return archive;
}

// The file that a save to `path` replaces. A link stays, and so does a file that is no archive.
std::filesystem::path replaceable(const std::filesystem::path& path) {
  if (is_symlink(path) && !exists(path)) {
    throw Error("", path, " is a link to ", read_symlink(path), ", which is not there. Mount or create that.");
  }
  if (!exists(path)) return path;
  std::string start(2, '\0');
  if (is_regular_file(path)) std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  if (!is_regular_file(path) || (start != "PK" && file_size(path) > 0)) {
    throw Error("", path, " is not a checkpoint, and would be lost. Remove it, or save elsewhere.");
  }
  return canonical(path);
}

void flush_to_disk(const std::filesystem::path& path) {
  const Descriptor file(checked(::open(path.c_str(), O_RDONLY | O_CLOEXEC), "open the checkpoint"));
  checked(::fsync(file.number()), "flush the checkpoint");
}

}  // namespace

Archive Archive::from_bytes(const std::string& bytes) {
  std::istringstream stream(bytes);
  return tree_of(torch::jit::load(stream));
}

Archive Archive::from_file(const std::filesystem::path& path) {
  if (!is_regular_file(path)) throw Error("there is no checkpoint at ", path, ". Give the file that was saved.");
  try {
    return read_file(path.string());
  } catch (const NeedsCode& error) {
    throw Error("", path, " holds ", error.what(), ", and loading that could run code. If you trust the file, read it ",
                "with torch::load before you wrap the model.");
  } catch (const std::exception& error) {
    const std::string reason = error.what();
    throw Error("", path, " is damaged, or is not a LibTorch archive (", reason.substr(0, reason.find('\n')),
                "). Load another checkpoint.");
  }
}

std::string Archive::to_bytes() const {
  OutputArchive output;
  fill(*this, output);
  std::ostringstream stream;
  output.save_to(stream);
  return stream.str();
}

void Archive::to_file(const std::filesystem::path& path) const {
  const std::filesystem::path target = replaceable(path);
  const std::filesystem::path folder = absolute(target).parent_path();
  const std::filesystem::path partial = target.string() + ".isoshard-partial";
  create_directories(folder);
  try {
    std::ofstream stream(partial, std::ios::binary);
    pickle_to(*this, stream);
    stream.close();
    if (!stream) throw Error("could not write ", path, ": ", std::strerror(errno), ". The old checkpoint is intact.");
    flush_to_disk(partial);
    rename(partial, target);
  } catch (...) {
    std::error_code ignored;
    remove(partial, ignored);
    throw;
  }
  flush_to_disk(folder);
}

void Archive::for_each(const std::function<void(const std::string&, c10::IValue&)>& visit, const std::string& prefix) {
  for (auto& [key, value] : values) visit(prefix + key, value);
  for (auto& [key, folder] : folders) folder.for_each(visit, prefix + key + '.');
}

std::int64_t Archive::checksum() {
  std::uint64_t hash = 1;
  for_each([&](const std::string& /*name*/, const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const at::Tensor dense = value.toTensor().contiguous();
    const auto* bytes = static_cast<const char*>(dense.const_data_ptr());
    for (std::size_t at = 0; at < dense.nbytes(); at += sizeof(hash)) {
      std::uint64_t word = 0;
      std::memcpy(&word, bytes + at, std::min(sizeof(word), dense.nbytes() - at));
      hash = mix_into(hash, word);
    }
  });
  return static_cast<std::int64_t>(hash);
}

}  // namespace isoshard
