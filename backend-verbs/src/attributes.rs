//! What a device and a port say of themselves, under the names of the C tool's `interfaces`.

use rdma_sys::{ibv_device_attr, ibv_port_attr};

use crate::inventory::mtu_bytes;

type Attributes = Vec<(&'static str, String)>;

/// Each field under its own name, formatted as given.
macro_rules! fields {
    ($from:ident, $format:literal, $($field:ident)*) => {
        [$((stringify!($field), format!($format, $from.$field))),*]
    };
}

pub(crate) fn of_device(device: &ibv_device_attr) -> Attributes {
    let firmware = device.fw_ver.iter().take_while(|&&c| c != 0).map(|&c| char::from(c as u8));
    let mut all = vec![
        ("Firmware", firmware.collect()),
        ("NodeGUID", format!("{:x}", u64::from_be(device.node_guid))),
        ("Sys_Image_GUID", format!("{:x}", u64::from_be(device.sys_image_guid))),
    ];
    all.extend(fields!(device, "{:x}", page_size_cap vendor_id vendor_part_id hw_ver
        device_cap_flags atomic_cap));
    all.extend(
        fields!(device, "{}", max_mr_size max_qp max_qp_wr max_sge max_sge_rd max_cq max_cqe
        max_mr max_pd max_qp_rd_atom max_ee_rd_atom max_res_rd_atom max_ee max_rdd max_mw
        max_raw_ipv6_qp max_raw_ethy_qp max_mcast_grp max_mcast_qp_attach max_total_mcast_qp_attach
        max_ah max_fmr max_map_per_fmr max_srq max_srq_wr max_srq_sge max_pkeys local_ca_ack_delay
        phys_port_cnt),
    );
    all
}

pub(crate) fn of_port(port: &ibv_port_attr) -> Attributes {
    let name = |names: &[&str], number: usize| {
        names.get(number).map_or_else(|| number.to_string(), |&name| name.to_owned())
    };
    let states = ["NOP", "DOWN", "INIT", "ARMED", "ACTIVE", "ACTIVE_DEFER"];
    let mut all = vec![
        ("state", format!("PORT_{}", name(&states, port.state as usize))),
        ("link_layer", name(&["UNSPECIFIED", "INFINIBAND", "ETHERNET"], port.link_layer.into())),
        ("max_mtu", mtu_bytes(port.max_mtu).to_string()),
        ("active_mtu", mtu_bytes(port.active_mtu).to_string()),
    ];
    all.extend(fields!(port, "{:x}", port_cap_flags flags));
    all.extend(
        fields!(port, "{}", gid_tbl_len max_msg_sz bad_pkey_cntr qkey_viol_cntr pkey_tbl_len
        lid sm_lid lmc max_vl_num sm_sl subnet_timeout init_type_reply active_width active_speed
        phys_state),
    );
    all
}
