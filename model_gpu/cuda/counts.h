// Totals over all devices since the process started. `model_gpu.Counts` says what each one means.
#pragma once

#include <cmath>
#include <string_view>

namespace model_gpu {

struct Counts {
  double busy_seconds = 0;
  double kernels = 0;
  double bytes_in = 0;
  double bytes_out = 0;
  double bytes_in_place = 0;
  double bytes_from_peer = 0;
  double bytes_to_peer = 0;
  double bytes_from_disk = 0;
  double bytes_to_disk = 0;
  double misdirected_copies = 0;
  double maps = 0;
  double unmaps = 0;
  double mallocs = 0;
  double device_syncs = 0;
  double stream_syncs = 0;
  double event_syncs = 0;
  double pinned_bytes = 0;
  double device_bytes = 0;
  double races = 0;

  double named(std::string_view name) const {
    if (name == "busy_seconds") return busy_seconds;
    if (name == "kernels") return kernels;
    if (name == "bytes_in") return bytes_in;
    if (name == "bytes_out") return bytes_out;
    if (name == "bytes_in_place") return bytes_in_place;
    if (name == "bytes_from_peer") return bytes_from_peer;
    if (name == "bytes_to_peer") return bytes_to_peer;
    if (name == "bytes_from_disk") return bytes_from_disk;
    if (name == "bytes_to_disk") return bytes_to_disk;
    if (name == "misdirected_copies") return misdirected_copies;
    if (name == "maps") return maps;
    if (name == "unmaps") return unmaps;
    if (name == "mallocs") return mallocs;
    if (name == "device_syncs") return device_syncs;
    if (name == "stream_syncs") return stream_syncs;
    if (name == "event_syncs") return event_syncs;
    if (name == "pinned_bytes") return pinned_bytes;
    if (name == "device_bytes") return device_bytes;
    if (name == "races") return races;
    return NAN;
  }
};

}  // namespace model_gpu
