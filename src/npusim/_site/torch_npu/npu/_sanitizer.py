from npusim.check.sanitizer import NPUSanitizer, enable_npu_sanitizer, npu_sanitizer
