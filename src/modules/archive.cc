#include "modules/archive.h"

#include <fcntl.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/import.h>

#include <fstream>
#include <sstream>

#include "isoshard/error.h"
#include "kernels/hash.h"
#include "transport/shm/descriptor.h"

namespace isoshard {
namespace {

using torch::serialize::OutputArchive;

Archive tree_of(const torch::jit::Module& module) {
  Archive archive;
  for (const auto& attribute : module.named_attributes(/*recurse=*/false)) {
    if (attribute.value.isModule()) {
      archive.folders[attribute.name] = tree_of(attribute.value.toModule());
    } else if (attribute.name != "training" && attribute.name != "_is_full_backward_hook") {
      archive.values[attribute.name] = {attribute.value};
    }
  }
  return archive;
}

void fill(const Archive& archive, OutputArchive& output) {
  for (const auto& [key, entry] : archive.values) {
    if (entry.role == Archive::Role::Other) {
      output.write(key, entry.value);
    } else {
      output.write(key, entry.value.toTensor(), /*is_buffer=*/entry.role == Archive::Role::Buffer);
    }
  }
  for (const auto& [key, folder] : archive.folders) {
    OutputArchive nested(output.compilation_unit());
    fill(folder, nested);
    output.write(key, nested);
  }
}

void write_to(const Archive& archive, std::ostream& stream) {
  OutputArchive output;
  fill(archive, output);
  // Torch's writer aborts the process if a write fails in its destructor, so the stream alone keeps the failure.
  output.save_to([&](const void* data, std::size_t size) {
    if (data == nullptr) {
      stream.seekp(static_cast<std::streamoff>(size), std::ios::cur);
    } else {
      stream.write(static_cast<const char*>(data), static_cast<std::streamsize>(size));
    }
    return size;
  });
}

void flush_to_disk(const std::filesystem::path& path) {
  const shm::Descriptor file(shm::checked(::open(path.c_str(), O_RDONLY | O_CLOEXEC), "open the checkpoint"));
  shm::checked(::fsync(file.number()), "flush the checkpoint");
}

}  // namespace

Archive Archive::from_bytes(const std::string& bytes) {
  std::istringstream stream(bytes);
  return tree_of(torch::jit::load(stream));
}

Archive Archive::from_file(const std::filesystem::path& path) {
  if (!is_regular_file(path)) throw Error("there is no checkpoint at ", path, ". Give the file that was saved.");
  try {
    return tree_of(torch::jit::load(path.string(), c10::Device(c10::kCPU)));
  } catch (const std::exception& error) {
    const std::string reason = error.what();
    throw Error("", path, " is damaged, or is not a LibTorch archive (", reason.substr(0, reason.find('\n')),
                "). Load another checkpoint.");
  }
}

std::string Archive::to_bytes() const {
  std::ostringstream stream;
  write_to(*this, stream);
  return stream.str();
}

void Archive::to_file(const std::filesystem::path& path) const {
  const std::filesystem::path folder = absolute(path).parent_path();
  const std::filesystem::path partial = path.string() + ".partial";
  create_directories(folder);
  try {
    std::ofstream stream(partial, std::ios::binary);
    write_to(*this, stream);
    stream.close();
    if (!stream) throw Error("could not write ", path, ": ", std::strerror(errno), ". The old checkpoint is intact.");
    flush_to_disk(partial);
    rename(partial, path);
  } catch (...) {
    std::error_code ignored;
    remove(partial, ignored);
    throw;
  }
  flush_to_disk(folder);
}

void Archive::for_each(const std::function<void(const std::string&, c10::IValue&)>& visit, const std::string& prefix) {
  for (auto& [key, entry] : values) visit(prefix + key, entry.value);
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
