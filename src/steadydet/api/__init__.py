"""One module for each public function. torch is imported only after the options are checked."""
