{
  global: tenon_driver; emulated_current_gpu;
  local: *;
};
