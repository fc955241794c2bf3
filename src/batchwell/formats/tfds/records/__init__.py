"""Files of records (ArrayRecord and TFRecord), and the Example messages in them."""
