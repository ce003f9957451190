// The driver's modules and launches, which is how Triton and Inductor run their kernels.
#include <elf.h>

#include <string>

#include "machine.h"
#include "missing_twin.h"
#include "model_gpu.h"

using namespace model_gpu;

namespace {

// Holds the positions of those parameters that are wide enough to be addresses.
struct Function {
  std::string name;
  std::vector<int> wide_parameters;
};

// A module is its image's notes, by the name of their kernel.
using Module = std::unordered_map<std::string, Function>;

// Reads a kernel's notes. Each has a format, a kind and either a value or the size of what follows.
std::vector<int> wide_parameters(const uint8_t* notes, size_t size_bytes) {
  constexpr uint8_t kSizedFormat = 4, kParameterKind = 0x17;
  struct Parameter {
    uint32_t index;
    uint16_t position, offset;
    uint32_t flags : 18, size_bytes : 14;
  };
  std::vector<int> found;
  for (const uint8_t* note = notes; note < notes + size_bytes;) {
    auto* parameter = reinterpret_cast<const Parameter*>(note + 4);
    if (note[1] == kParameterKind && parameter->size_bytes == sizeof(void*)) found.push_back(parameter->position);
    note += 4 + (note[0] == kSizedFormat ? *reinterpret_cast<const uint16_t*>(note + 2) : 0);
  }
  return found;
}

// Nothing tells how much of an operand a kernel uses, so each of its threads is taken to use this much.
constexpr double kGuessedBytesPerThread = 16;

}  // namespace

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
  constexpr std::string_view kNotesPrefix = ".nv.info.";
  auto* bytes = static_cast<const uint8_t*>(image);
  auto* header = static_cast<const Elf64_Ehdr*>(image);
  if (std::string_view(static_cast<const char*>(image), SELFMAG) != ELFMAG) return CUDA_ERROR_INVALID_IMAGE;
  auto module = std::make_unique<Module>();
  auto* sections = reinterpret_cast<const Elf64_Shdr*>(bytes + header->e_shoff);
  auto* names = reinterpret_cast<const char*>(bytes + sections[header->e_shstrndx].sh_offset);
  for (const Elf64_Shdr* section = sections; section < sections + header->e_shnum; section++) {
    if (std::string title = names + section->sh_name; title.starts_with(kNotesPrefix)) {
      std::string name = title.substr(kNotesPrefix.size());
      (*module)[name] = {name, wide_parameters(bytes + section->sh_offset, section->sh_size)};
    }
  }
  CUresult result = as_driver([&] { return model_gpu_load_kernel(module.get()); });
  if (!result) *handle = reinterpret_cast<CUmodule>(module.release());
  return result;
}

CUresult cuModuleLoad(CUmodule* handle, const char* path) {
  std::string image;
  std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path, "rb"), std::fclose);
  if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
  for (int byte; (byte = std::fgetc(file.get())) != EOF;) image.push_back(byte);
  return cuModuleLoadData(handle, image.data());
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  Module& module = *reinterpret_cast<Module*>(handle);
  if (!module.contains(name)) return CUDA_ERROR_NOT_FOUND;
  *function = reinterpret_cast<CUfunction>(&module[name]);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
           : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuCtxGetLimit(size_t*, CUlimit) { return CUDA_ERROR_UNSUPPORTED_LIMIT; }

CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_ERROR_UNSUPPORTED_LIMIT; }

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  cudaPointerAttributes attributes;
  cudaPointerGetAttributes(&attributes, reinterpret_cast<void*>(address));
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  if (attributes.type == cudaMemoryTypeUnregistered) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr*>(value) = address;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned, CUstream stream, void** arguments,
                        void**) {
  const Function& function = *reinterpret_cast<Function*>(handle);
  if (settings().is_computing) {
    report_missing_twin(function.name.c_str());
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  return as_driver([&] {
    LockedMachine machine;
    double size_bytes = kGuessedBytesPerThread * grid_x * grid_y * grid_z * block_x * block_y * block_z;
    double seconds = 0;
    for (int position : function.wide_parameters) {
      void* operand = *static_cast<void**>(arguments[position]);
      seconds += machine->use_in_place(operand, size_bytes);
      if (machine->device_holding(operand)) seconds += size_bytes / settings().memory_bytes_per_second;
    }
    return machine->fault ? machine->status() : machine->launch(stream, seconds);
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction function, void** arguments, void** extra) {
  return cuLaunchKernel(function, launch->gridDimX, launch->gridDimY, launch->gridDimZ, launch->blockDimX,
                        launch->blockDimY, launch->blockDimZ, launch->sharedMemBytes, launch->hStream,
                        arguments, extra);
}
