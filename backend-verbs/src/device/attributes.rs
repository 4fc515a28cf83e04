//! Device and port attributes, under the names of the C tool's `interfaces`.

use rdma_sys::{ibv_device_attr, ibv_port_attr};

type Attributes = Vec<(&'static str, String)>;

/// Each field under its own name, formatted as given.
macro_rules! fields {
    ($from:ident, $format:literal, $($field:ident)*) => {
        [$((stringify!($field), format!($format, $from.$field))),*]
    };
}

/// The bytes that an `ibv_mtu` stands for.
pub(crate) fn mtu_bytes(code: u32) -> u16 {
    if (1..=5).contains(&code) { 128 << code } else { 0 }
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
    // Both have 16 bits, and stick at their maximum.
    let counters = [("bad_pkey_cntr", port.bad_pkey_cntr), ("qkey_viol_cntr", port.qkey_viol_cntr)];
    let saturated = counters.iter().filter(|(_, count)| *count == u32::from(u16::MAX));
    let saturated: Vec<_> = saturated.map(|(name, _)| *name).collect();
    if !saturated.is_empty() {
        all.push(("saturated", saturated.join(", ")));
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_saturated_counter_keeps_its_value_and_is_named() {
        // SAFETY: the structure is integers only.
        let mut port: ibv_port_attr = unsafe { std::mem::zeroed() };
        port.bad_pkey_cntr = 65_534;
        assert!(of_port(&port).iter().all(|(name, _)| *name != "saturated"));
        port.qkey_viol_cntr = 65_535;
        let all = of_port(&port);
        assert!(all.contains(&("qkey_viol_cntr", "65535".into())));
        assert!(all.contains(&("saturated", "qkey_viol_cntr".into())));
    }
}
